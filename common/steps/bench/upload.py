"""Put a draft on the Hub. This runs only for a repository that the user has named."""

from pathlib import Path

from huggingface_hub import CommitOperationAdd, HfApi

from ...data.manifest import FILE as MANIFEST
from ...errors import StepError
from .card import FILE as CARD


def _shared_files(draft: Path) -> list[Path]:
    """The manifest names paths of the cluster, and a hidden file is no part of a draft."""
    found = (file.relative_to(draft) for file in sorted(draft.rglob("*")) if file.is_file())
    shown = (file for file in found if not any(part.startswith(".") for part in file.parts))
    return [file for file in shown if file.name not in (MANIFEST, CARD)]


def upload(draft: Path, card: str, repository: str) -> None:
    """A new repository is private. One that exists keeps its visibility."""
    files = [CommitOperationAdd(file.as_posix(), draft / file) for file in _shared_files(draft)]
    try:
        hub = HfApi()
        hub.create_repo(repository, private=True, exist_ok=True)
        hub.create_commit(
            repository,
            [*files, CommitOperationAdd(CARD, card.encode())],
            commit_message="Add the draft and its measured figures",
        )
    # Its network errors have no common base, and differ between releases.
    except Exception as error:
        raise StepError(
            "upload-failed",
            f"cannot upload to {repository}: {error}. The results are saved, so a resume only "
            "uploads. It needs the network, and an HF_TOKEN that may write there.",
        ) from None
    print(f"uploaded the draft to {repository}")
