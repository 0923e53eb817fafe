"""Read the rows of a data set on the Hugging Face Hub, or of one file in it."""

import errno
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from ..errors import StepError
from ..hub import lasting_reason, raise_if_transient
from .readers.base import held_to_limit
from .rows import Row, file_rows

HUB_NAME = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(?::(?P<subset>[\w.-]+)|/(?P<file>.+))?")

Pin = Callable[[str], str]
"""Takes the commit at which the repository stands now, and gives the commit to read."""


def unpinned(commit: str) -> str:
    return commit


def _download(repo: str, file: str, revision: str | None = None) -> tuple[Path, str]:
    """A file's path in the Hub's cache, which is `snapshots/COMMIT/FILE`, and its commit."""
    from huggingface_hub import hf_hub_download

    path = Path(hf_hub_download(repo, file, repo_type="dataset", revision=revision))
    return path, path.parts[-1 - len(Path(file).parts)]


def _file_rows(repo: str, file: str, pin: Pin, column: str | None) -> Iterator[Row]:
    path, newest = _download(repo, file)
    commit = pin(newest)
    if commit != newest:
        path, _ = _download(repo, file, commit)
    return file_rows(path, column)


def _newest_commit(repo: str) -> str:
    """The commit that `datasets` takes: that of the README, or else the one in the index."""
    from huggingface_hub import dataset_info
    from huggingface_hub.errors import RemoteEntryNotFoundError

    try:
        return _download(repo, "README.md")[1]
    except RemoteEntryNotFoundError:
        pass
    return str(dataset_info(repo).sha)


def _streamed_rows(
    name: str, repo: str, subset: str | None, split: str | None, pin: Pin
) -> Iterator[Row]:
    from datasets import load_dataset

    newest = _newest_commit(repo)
    commit = pin(newest)
    # Given a revision, `datasets` ignores the column types that the Hub has worked out.
    revision = None
    if commit != newest:
        revision = commit
    splits = load_dataset(repo, subset, streaming=True, revision=revision)
    if not split and len(splits) == 1:
        split = next(iter(splits))
    split = split or "train"
    if split not in splits:
        known = ", ".join(map(str, splits))
        raise StepError("missing-input", f"{name} has no split {split!r}, only {known}")
    # Media stay as their bytes.
    for number, value in enumerate(splits[split].decode(False), 1):
        yield held_to_limit(f"{name}, row {number}", value)


def hub_rows(
    name: str, split: str | None, pin: Pin = unpinned, column: str | None = None
) -> Iterator[Row]:
    """The rows of `org/set`, `org/set:subset` or `org/set/path/file.jsonl`."""
    match = HUB_NAME.fullmatch(name)
    assert match
    try:
        if match["file"]:
            yield from _file_rows(match["repo"], match["file"], pin, column)
        else:
            yield from _streamed_rows(name, match["repo"], match["subset"], split, pin)
    except StepError:
        raise
    except ImportError as error:
        raise StepError("missing-package", f"reading {name} needs {error.name}") from None
    # The clients' errors have no common base.
    except Exception as error:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise_if_transient(error, name)
        raise StepError(
            "missing-input",
            f"{name} is no local path, and the Hub did not give it: {lasting_reason(error)}",
        ) from None
