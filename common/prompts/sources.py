"""Find the rows behind a name: a file, a folder, or a Hub data set, which may be staged."""

import hashlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

from ..errors import StepError
from ..notices import warn
from .folders import list_folder
from .hub import HUB_NAME, hub_rows, unpinned
from .rows import Row, file_rows, is_data_file

STAGING_VARIABLE = "DRAFTLINE_STAGED"


def is_hub_name(name: str) -> bool:
    """Whether `name` is `org/set`, `org/set:subset` or `org/set/file.jsonl`, and no local path."""
    match = HUB_NAME.fullmatch(name)
    if not match or os.path.exists(name):
        return False
    return is_data_file(Path(name)) == bool(match["file"])


def _folder_files(folder: Path, split: str | None, column: str | None) -> list[Path]:
    listing = list_folder(folder, split, column)
    for note in listing.notes:
        print(note)
    for warning in listing.warnings:
        warn(warning)
    return listing.files


def source_rows(name: str, split: str | None = None, column: str | None = None) -> Iterator[Row]:
    """The rows of a file, of a folder, or of a source on the Hub, which `fetch` may have staged."""
    path = Path(name)
    stage = os.environ.get(STAGING_VARIABLE)
    if stage and is_hub_name(name):
        yield from file_rows(Path(stage, prompts_name(name, split, column)))
    elif is_hub_name(name):
        yield from hub_rows(name, split, unpinned, column)
    elif path.exists():
        files = [path]
        if path.is_dir():
            files = _folder_files(path, split, column)
        for file in files:
            yield from file_rows(file, column, str(file.parent))
    else:
        raise StepError("missing-input", f"{path} does not exist")


def staged_name(kind: str, name: str, suffix: str = "") -> str:
    """A path within the staging folder, which is readable and still unique for each `name`."""
    readable = re.sub(r"[^A-Za-z0-9.]+", "-", name).strip(".-")[-80:]
    digest = hashlib.sha256(name.encode(errors="replace")).hexdigest()[:8]
    return f"{kind}/{readable}-{digest}{suffix}"


def prompts_name(source: str, split: str | None, column: str | None) -> str:
    """Where `fetch` stages the prompts of a data set on the Hub."""
    if split:
        source += f" {split}"
    if column:
        source += f" column {column}"
    return staged_name("prompts", source, ".jsonl")
