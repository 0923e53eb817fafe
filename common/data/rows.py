"""Stream the rows of one data file, whatever its format. A row knows where it stands."""

import csv
import itertools
import json
import re
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from ..errors import StepError
from .messages import names_prompts
from .text import open_text

MAX_ROW_CHARACTERS = 16 * 2**20
_TOO_LONG = f"the row is longer than {MAX_ROW_CHARACTERS:,} characters"
_HEADER_SEARCH_LINES = 20


@dataclass(frozen=True)
class Row:
    """`place` is `file:line`. A row that could not be parsed has a `problem` and no `value`."""

    place: str
    value: object = None
    problem: str = ""
    folder: str | None = None
    """That of its file, where the paths of its media start. None for a row from the Hub."""


def _lines(stream: TextIO) -> Iterator[tuple[int, str | None]]:
    """Numbered lines that are not blank. One past the limit is None, and is never held whole."""
    for number in itertools.count(1):
        line = stream.readline(MAX_ROW_CHARACTERS + 1)
        if not line:
            return
        if len(line) > MAX_ROW_CHARACTERS and not line.endswith("\n"):
            while line and not line.endswith("\n"):
                line = stream.readline(MAX_ROW_CHARACTERS)
            yield number, None
        # Files joined with `cat` keep a byte-order mark at each seam.
        elif (line := line.lstrip("\ufeff").removesuffix("\n")).strip(" \t\x1a"):
            yield number, line


def _text_rows(path: Path) -> Iterator[Row]:
    with open_text(path) as stream:
        for number, line in _lines(stream):
            yield Row(f"{path}:{number}", line, _TOO_LONG if line is None else "")


def _json_problem(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"not valid JSON: {error.msg.removesuffix(' at')} at column {error.colno}"
    return "the JSON is nested too deeply" if isinstance(error, RecursionError) else str(error)


def _json_lines(path: Path) -> Iterator[Row]:
    for row in _text_rows(path):
        try:
            yield row if row.problem else Row(row.place, json.loads(str(row.value)))
        except (ValueError, RecursionError) as error:
            yield Row(row.place, problem=_json_problem(error))


class _JsonValues:
    """The values of a JSON array, or of objects that follow each other, one at a time."""

    _GAP = re.compile(r"[\s,]*")

    def __init__(self, path: Path, stream: TextIO, head: str, start: int) -> None:
        self.path, self.stream = path, stream
        self.text, self.at, self.line = head, 0, 1
        self._advance(start)

    def _advance(self, to: int) -> None:
        self.line += self.text.count("\n", self.at, to)
        self.at = to

    def _read_more(self) -> bool:
        rest = self.text[self.at :]
        more = self.stream.read(max(2**16, len(rest))) if len(rest) <= MAX_ROW_CHARACTERS else ""
        self.text, self.at = rest + more, 0
        return bool(more)

    def _peek(self) -> str:
        while True:
            gap = self._GAP.match(self.text, self.at)
            self._advance(gap.end() if gap else self.at)
            if self.at < len(self.text) or not self._read_more():
                return self.text[self.at : self.at + 1]

    def _next(self) -> Row:
        while True:
            try:
                value, end = json.JSONDecoder().raw_decode(self.text, self.at)
            except (ValueError, RecursionError) as error:
                inner = self.text.count("\n", self.at, getattr(error, "pos", self.at))
                if not self._read_more():
                    too_long = len(self.text) > MAX_ROW_CHARACTERS
                    problem = _json_problem(error) + (f", or {_TOO_LONG}" if too_long else "")
                    # Unlike JSONL, such a file gives no safe place to go on from.
                    raise StepError(
                        "bad-data", f"{self.path}:{self.line + inner}: {problem}"
                    ) from None
            else:
                row = Row(f"{self.path}:{self.line}", value)
                self._advance(end)
                return row

    def rows(self, closer: str, alone: bool) -> Iterator[Row]:
        while (first := self._peek()) not in (closer, ""):
            yield self._next()
        if first != closer:
            raise StepError("bad-data", f"{self.path}:{self.line}: the file ends inside a list")
        self._advance(self.at + len(closer))
        if alone and self._peek():
            raise StepError("bad-data", f"{self.path}:{self.line}: more follows the list's end")


def _is_json_lines(head: str) -> bool:
    """Whether a `.json` file has a value a line, as `datasets` and pandas write them."""
    lines = [line for line in head.split("\n") if line.strip()][:2]
    if len(lines) < 2:
        return False
    try:
        json.loads(lines[0])
    except (ValueError, RecursionError):
        return False
    return True


def _json_rows(path: Path) -> Iterator[Row]:
    with open_text(path) as stream:
        head = stream.read(2**20)
        array = re.match(r"\s*\[", head)
        # As in {"version": 2, "data": [...]}.
        wrapper = re.match(r'\s*\{[^{}\[\]]*?"(data|rows|prompts|items|examples)"\s*:\s*\[', head)
        spread = re.match(r"\s*\{[ \t]*\n\s*\"", head)
        if _is_json_lines(head):
            yield from _json_lines(path)
        elif opening := array or wrapper:
            yield from _JsonValues(path, stream, head, opening.end()).rows("]", alone=bool(array))
        elif spread or _suffix(path) == ".json":
            yield from _JsonValues(path, stream, head, 0).rows("", alone=True)
        else:
            yield from _json_lines(path)


def _csv_header(path: Path, stream: TextIO) -> tuple[int, str, list[str]]:
    """The header's line, delimiter and names. Spreadsheets put titles and `sep=` above it."""
    usual = "\t" if _suffix(path) == ".tsv" else ","
    first = ""
    for number, line in itertools.islice(_lines(stream), _HEADER_SEARCH_LINES):
        line = (line or "")[: 2**16]
        first = first or line
        for delimiter in (usual, ",", ";", "\t", "|"):
            names = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            if names_prompts(names):
                return number, delimiter, names
    raise StepError(
        "bad-data",
        f"{path}:1: no header names a column of prompts, such as `prompt`, `instruction` or "
        f"`messages`; the file starts with {first[:80]!r}",
    )


def _csv_rows(path: Path) -> Iterator[Row]:
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    with open_text(path) as stream:
        header, delimiter, names = _csv_header(path, stream)
        # Only a file whose header has them pads its cells with spaces.
        padded = _padded(path, header, delimiter)
        reader = csv.reader(stream, delimiter=delimiter, strict=True, skipinitialspace=padded)
        while True:
            start = reader.line_num + 1
            place = f"{path}:{header + start}"
            try:
                cells = next(reader)
            except StopIteration:
                return
            except csv.Error as error:
                if reader.line_num > start:
                    raise StepError(
                        "bad-data",
                        f"{place}: a quote opens here and is not closed properly, so the rows "
                        f"up to line {header + reader.line_num} cannot be told apart",
                    ) from None
                yield Row(place, problem=f"not valid CSV: {error}")
                continue
            if any(cell.strip() for cell in cells[len(names) :]):
                problem = f"{len(cells)} cells under {len(names)} columns"
                yield Row(place, problem=f"{problem}; quote text that holds {delimiter!r}")
            elif any(cell.strip(" \t\x1a") for cell in cells) and cells != names:
                yield Row(place, dict(zip(names, cells, strict=False)))


def _padded(path: Path, header: int, delimiter: str) -> bool:
    with open_text(path) as stream:
        return f"{delimiter} " in next(itertools.islice(stream, header - 1, None))


def _parquet_rows(path: Path) -> Iterator[Row]:
    try:
        from pyarrow import ArrowException, parquet
    except ImportError:
        raise StepError("missing-package", f"reading {path} needs the package pyarrow") from None
    try:
        with parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            values = (value for batch in file.iter_batches(256) for value in batch.to_pylist())
            for number, value in enumerate(values, 1):
                yield Row(f"{path}, row {number}", value)
    except ArrowException as error:
        raise StepError("bad-data", f"{path} is not valid Parquet: {error}") from None


READERS: dict[str, Callable[[Path], Iterator[Row]]] = {
    ".jsonl": _json_rows,
    ".ndjson": _json_rows,
    ".json": _json_rows,
    ".parquet": _parquet_rows,
    ".csv": _csv_rows,
    ".tsv": _csv_rows,
    ".txt": _text_rows,
}


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def is_data_file(path: Path) -> bool:
    return _suffix(path) in READERS


def file_rows(path: Path) -> Iterator[Row]:
    if not is_data_file(path):
        raise StepError("bad-data", f"{path}: the name must end in one of {', '.join(READERS)}")
    try:
        yield from READERS[_suffix(path)](path)
    except (OSError, EOFError, zlib.error) as error:
        raise StepError("bad-data", f"cannot read {path}: {error}") from None
