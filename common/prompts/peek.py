"""Look at a bounded part of a data file, for the lengths and the number of its rows.

The launcher runs this module in a process of its own for the formats that need pyarrow, which
would bring NumPy into it.
"""

import itertools
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ..errors import BrokenRowError, StepError
from .lengths import Lengths, lengths_of
from .messages import parse_row
from .readers.arrow_files import parquet_row_count
from .readers.base import Row, format_of
from .rows import TABLE_READERS, file_rows
from .text import COMPRESSIONS, ReadLimitError

_WINDOW_BYTES = 2**16
_READ_FOR_A_WINDOW, _PARSED_IN_A_WINDOW = 768, 16
_LONGEST_LINE = 2**20
_SECOND_TRY_BYTES = 2**22
_USUAL_COMPRESSION = 4


class Stretch(NamedTuple):
    """What was seen of one stretch of a file."""

    sampled: list[Lengths]
    """Usable rows, evenly spaced among those that were seen."""
    seen: float
    """The usable rows that were seen, from its start on."""
    rows: float
    """The usable rows that it is estimated to have in all."""
    is_counted: bool = True
    """False if `rows` is only good enough to weigh it against others."""
    problem: str = ""
    """The place and the fault of the first row that cannot be used."""


def _spaced(count: int, most: int) -> list[int]:
    taken = min(count, most)
    return [number * count // taken for number in range(taken)]


def _measured(rows: Sequence[Row], column: str | None, seen: int, scale: float) -> Stretch:
    """`rows` were picked from `seen` rows, each of which stands for `scale` rows."""
    sampled, problems = [], []
    for row in rows:
        try:
            if row.problem:
                raise BrokenRowError(row.problem)
            sampled.append(lengths_of(parse_row(row.value, column).messages))
        except BrokenRowError as error:
            problems.append(f"{row.place}: {error}")
    usable = seen * len(sampled) / max(len(rows), 1)
    return Stretch(sampled, usable, usable * scale, problem=next(iter(problems), ""))


def _window(path: Path, start: int, width: int) -> list[bytes]:
    """The lines that start within `width` bytes from `start` on. A very long one is cut."""
    with path.open("rb") as stream:
        if start:
            stream.seek(start - 1)
            stream.readline(width + 1)
        data = stream.read(max(start + width - stream.tell(), 0))
        if data and not data.endswith(b"\n"):
            data += stream.readline(_LONGEST_LINE)
    return [line for line in data.split(b"\n") if line.strip()]


def _line_row(path: Path, line: bytes) -> Row:
    try:
        value = line.decode("utf-8-sig")
        if "\0" in value:
            return Row(str(path), problem="it is UTF-16")
        if path.suffix.lower() == ".txt":
            return Row(str(path), value)
        return Row(str(path), json.loads(value))
    except (ValueError, RecursionError) as error:
        return Row(str(path), problem=str(error))


def _spread(path: Path, column: str | None, size: int, windows: int) -> list[Stretch]:
    """Evenly spaced windows of a file with a row on each line, which may be sorted."""
    stretches = []
    for start, end in itertools.pairwise([*_spaced(size, windows), size]):
        width = min(end - start, _WINDOW_BYTES)
        lines = _window(path, start, width)
        rows = [_line_row(path, lines[at]) for at in _spaced(len(lines), _PARSED_IN_A_WINDOW)]
        stretches.append(_measured(rows, column, len(lines), (end - start) / width))
    # Of a list with a row on several lines, only scraps are seen.
    if not stretches[0].sampled:
        return []
    return stretches


def _first_rows(
    path: Path, column: str | None, most_bytes: int, most_rows: int
) -> tuple[list[Row], bool]:
    """The rows at the start of a file, and whether they are all."""
    rows: list[Row] = []
    try:
        for row in file_rows(path, column, most_bytes=most_bytes):
            if len(rows) >= most_rows:
                return rows, False
            rows.append(row)
    except ReadLimitError:
        return rows, False
    return rows, True


def _rough_scale(rows: list[Row], size: int) -> float:
    return size / sum(len(str(row.value)) for row in rows)


def _picked(
    rows: list[Row], column: str | None, windows: int, scale: float, is_counted: bool
) -> Stretch:
    picked = [rows[at] for at in _spaced(len(rows), windows * _PARSED_IN_A_WINDOW)]
    return _measured(picked, column, len(rows), max(scale, 1))._replace(is_counted=is_counted)


def _text_start(path: Path, column: str | None, size: int, windows: int) -> list[Stretch]:
    """A few bytes give enough short rows, and long rows get more."""
    most_rows = windows * _READ_FOR_A_WINDOW
    for most_bytes in (2 * _WINDOW_BYTES, windows * _WINDOW_BYTES):
        rows, is_whole = _first_rows(path, column, most_bytes, most_rows)
        if is_whole or len(rows) * windows >= 2 * most_rows:
            break
    scale, is_counted = size / most_bytes, 0 < len(rows) < most_rows
    if not rows and not is_whole:
        rows, is_whole = _first_rows(path, column, _SECOND_TRY_BYTES, _PARSED_IN_A_WINDOW)
    if is_whole:
        return [_picked(rows, column, windows, 1, is_counted=True)]
    if not rows:
        return []
    if not is_counted:
        scale = _rough_scale(rows, size)
    if path.suffix.lower() in COMPRESSIONS:
        scale, is_counted = scale * _USUAL_COMPRESSION, False
    return [_picked(rows, column, windows, scale, is_counted)]


def _table_start(path: Path, column: str | None, size: int, windows: int) -> Stretch:
    rows, is_whole = _first_rows(path, column, size, windows * _PARSED_IN_A_WINDOW)
    if is_whole:
        return _picked(rows, column, windows, 1, is_counted=True)
    if format_of(path.name) == ".parquet":
        return _picked(rows, column, windows, parquet_row_count(path) / len(rows), is_counted=True)
    return _picked(rows, column, windows, _rough_scale(rows, size), is_counted=False)


def peek(path: Path, column: str | None, windows: int) -> list[Stretch]:
    """A file's stretches in order, from about `windows` times 64 KiB. Empty if none was seen."""
    try:
        size = path.stat().st_size
        has_lines = path.suffix.lower() in (".jsonl", ".ndjson", ".txt")
        if has_lines and size > _WINDOW_BYTES:
            stretches = _spread(path, column, size, windows)
            if stretches:
                return stretches
        if format_of(path.name) in TABLE_READERS:
            return [_table_start(path, column, size, windows)]
        return _text_start(path, column, size, windows)
    except OSError:
        return []
    except StepError as error:
        if error.code == "missing-package":
            return []
        return [Stretch([], 0, 0, problem=str(error))]


if __name__ == "__main__":
    files = json.load(sys.stdin)
    json.dump([peek(Path(path), column, windows) for path, column, windows in files], sys.stdout)
