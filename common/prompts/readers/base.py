"""What all readers share: a file to read, a row that knows its place, and the limit on its size."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from ...notices import warn
from ..text import COMPRESSIONS, open_text

MAX_ROW_CHARACTERS = 16 * 2**20


@dataclass(frozen=True)
class Row:
    """One record of a data file.

    `place` is `file:line`. A row that could not be parsed has a `problem` and no `value`.
    """

    place: str
    value: object = None
    problem: str = ""
    folder: str | None = None
    """The folder of its file, where the paths of its media start. None for a row from the Hub."""


def format_of(name: str) -> str:
    """The ending that says what a file holds, such as `.jsonl` for `a.JSONL.gz`."""
    stem, dot, ending = name.lower().rpartition(".")
    if dot + ending in COMPRESSIONS:
        stem, dot, ending = stem.rpartition(".")
    if not stem:
        return ""
    return dot + ending


@dataclass(frozen=True)
class DataFile:
    path: Path
    column: str | None = None
    """The column that the user named as the prompt's."""
    folder: str | None = None
    """The `folder` of its rows."""
    most_bytes: int | None = None
    """How much of a text format may be read, before `ReadLimitError` is raised."""

    def open(self) -> TextIO:
        return open_text(self.path, self.most_bytes)

    def warn(self, text: str) -> None:
        """A look at the file's start is silent. Whoever reads it for its rows is warned."""
        if self.most_bytes is None:
            warn(text)


def too_long(place: str) -> Row:
    return Row(place, problem=f"the row is longer than {MAX_ROW_CHARACTERS:,} characters")


def held_to_limit(place: str, value: object, folder: str | None = None) -> Row:
    """The row of a value that was never text. Bytes are media, which have a limit of their own."""
    size, pending = 0, [value]
    while pending:
        item = pending.pop()
        if isinstance(item, str):
            size += len(item)
        elif isinstance(item, dict):
            size += len(item)
            pending += item.values()
        elif isinstance(item, list | tuple):
            size += len(item)
            pending += item
        if size > MAX_ROW_CHARACTERS:
            return too_long(place)
    return Row(place, value, "", folder)


def numbered_lines(stream: TextIO) -> Iterator[tuple[int, str | None]]:
    """Numbered lines that are not blank. One past the limit is None, and is never held whole."""
    for number in itertools.count(1):
        line = stream.readline(MAX_ROW_CHARACTERS + 1)
        if not line:
            return
        if len(line) > MAX_ROW_CHARACTERS and not line.endswith("\n"):
            while line and not line.endswith("\n"):
                line = stream.readline(MAX_ROW_CHARACTERS)
            yield number, None
            continue
        # Files joined with `cat` keep a byte-order mark at each seam.
        line = line.lstrip("\ufeff").removesuffix("\n")
        if line.strip(" \t\x1a"):
            yield number, line


def text_rows(file: DataFile) -> Iterator[Row]:
    """One prompt on each line."""
    with file.open() as stream:
        for number, line in numbered_lines(stream):
            if line is None:
                yield too_long(f"{file.path}:{number}")
            else:
                yield Row(f"{file.path}:{number}", line, "", file.folder)
