"""The commit of each Hub data set that a run keeps to: the first that any of its jobs saw."""

import os
from collections.abc import Iterator
from pathlib import Path

from ..formats.atomic import write_once
from ..formats.prepared import FOLDER
from ..options.declaration import SCRATCH_VARIABLE
from ..prompts.hub import HUB_NAME, hub_rows
from ..prompts.rows import Row
from ..prompts.sources import STAGING_VARIABLE, is_hub_name, source_rows


def _commit_file(name: str) -> Path | None:
    scratch, match = os.environ.get(SCRATCH_VARIABLE), HUB_NAME.fullmatch(name)
    if not (scratch and match and is_hub_name(name)) or os.environ.get(STAGING_VARIABLE):
        return None
    return Path(scratch, FOLDER, "commits", match["repo"].replace("/", "--"))


def commit_of(name: str) -> str | None:
    """The commit of a Hub data set that the run keeps to, once it has read from it."""
    file = _commit_file(name)
    if file and file.exists():
        return file.read_text().strip()
    return None


def pinned_rows(name: str, split: str | None, column: str | None) -> Iterator[Row]:
    """The rows of any source. Those of the Hub come from the commit that the run saw first."""
    file = _commit_file(name)
    if file is None:
        return source_rows(name, split, column)

    def pin(newest: str) -> str:
        write_once(file, newest + "\n")
        return file.read_text().strip()

    return hub_rows(name, split, pin, column)
