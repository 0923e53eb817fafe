"""Put a draft on the Hub. This runs only for a repository that the user has named."""

import json
import os
from pathlib import Path

from huggingface_hub import CommitOperationAdd, HfApi

from ..errors import StepError
from ..formats import seen
from .card import FILE as CARD

_CONFIGS = "*config*.json"
# What an engine loads, for a draft and for a whole model with its head. Other files may tell of the
# site or the data: manifests, a trainer's arguments, the hashes of prompts.
_LOADED = (
    *(_CONFIGS, "*.index.json", "*.safetensors", "pytorch_model*.bin", "model*.pt", "*.py"),
    *("tokenizer*.json", "tekken.json", "vocab.*", "merges.txt", "*.model", "*.tiktoken"),
    *("special_tokens_map.json", "added_tokens.json", "chat_template.json", "*.jinja"),
    *("LICENSE*", "NOTICE*"),
)


def _without_paths(value: object) -> object:
    """A config, with each absolute path cut down to its last name."""
    if isinstance(value, dict):
        return {key: _without_paths(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_without_paths(each) for each in value]
    if isinstance(value, str) and os.path.isabs(value) and value.count("/") > 1:
        return Path(value).name
    return value


def _public_content(file: Path) -> Path | bytes:
    if not file.match(_CONFIGS):
        return file
    try:
        config = json.loads(file.read_bytes())
    except ValueError as error:
        raise StepError(
            "upload-failed", f"{file} is no JSON, so nothing was sent: {error}"
        ) from None
    return (json.dumps(_without_paths(config), indent=2) + "\n").encode()


def _public_files(draft: Path, with_provenance: bool) -> list[CommitOperationAdd]:
    patterns = list(_LOADED)
    if with_provenance:
        patterns += [seen.TRAINED_FILE, seen.FILE]
    files = []
    for file in sorted(draft.rglob("*")):
        name = file.relative_to(draft)
        if not file.is_file() or any(part.startswith(".") for part in name.parts):
            continue
        if any(map(name.match, patterns)):
            files.append(CommitOperationAdd(name.as_posix(), _public_content(file)))
        elif name != Path(CARD):
            print(f"not uploaded: {name}")
    return files


def upload(draft: Path, card: str, repository: str, with_provenance: bool) -> None:
    """A new repository is private. One that exists keeps its visibility."""
    files = _public_files(draft, with_provenance)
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
