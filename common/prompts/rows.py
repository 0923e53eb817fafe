"""Read the rows of one data file, whatever its format. A row knows where it stands."""

import csv
import itertools
import json
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from ..errors import StepError
from .content import as_list
from .messages import names_prompts
from .text import open_text

MAX_ROW_CHARACTERS = 16 * 2**20
_TOO_LONG = f"the row is longer than {MAX_ROW_CHARACTERS:,} characters"
MAX_JSON_CHARACTERS = 2**30
_ROW_LISTS = ("data", "rows", "prompts", "items", "examples")
_HEADER_SEARCH_LINES = 20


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
            continue
        # Files joined with `cat` keep a byte-order mark at each seam.
        line = line.lstrip("\ufeff").removesuffix("\n")
        if line.strip(" \t\x1a"):
            yield number, line


def _text_rows(path: Path) -> Iterator[Row]:
    with open_text(path) as stream:
        for number, line in _lines(stream):
            if line is None:
                yield Row(f"{path}:{number}", problem=_TOO_LONG)
            else:
                yield Row(f"{path}:{number}", line)


def _json_problem(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"not valid JSON: {error.msg.removesuffix(' at')} at column {error.colno}"
    if isinstance(error, RecursionError):
        return "the JSON is nested too deeply"
    return str(error)


def _json_row(line: Row) -> Row:
    if line.problem:
        return line
    try:
        return Row(line.place, json.loads(str(line.value)))
    except (ValueError, RecursionError) as error:
        return Row(line.place, problem=_json_problem(error))


def _is_list_of_rows(value: object) -> bool:
    if not isinstance(value, list) or not value:
        return False
    return isinstance(value[0], dict) and names_prompts(list(value[0]))


def _json_lines(path: Path) -> Iterator[Row]:
    for number, line in enumerate(_text_rows(path)):
        row = _json_row(line)
        if number == 0 and (str(line.value).strip() in ("[", "{") or _is_list_of_rows(row.value)):
            raise StepError(
                "bad-data",
                f"{line.place}: this is not one row on a line of its own. Save the file as JSON "
                "Lines, or as a .json file that holds one list of rows.",
            )
        yield row


def _json_document(path: Path) -> Iterator[Row]:
    """Read a list of rows, which may stand under a key, as in {"version": 2, "data": [...]}."""
    with open_text(path) as stream:
        text = stream.read(MAX_JSON_CHARACTERS + 1)
    if len(text) > MAX_JSON_CHARACTERS:
        raise StepError(
            "bad-data",
            f"{path}: a .json file is read whole, and may have {MAX_JSON_CHARACTERS:,} characters. "
            "Save it as .jsonl, with a row on each line.",
        )
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        # `datasets` and pandas write JSON Lines under this name too.
        if getattr(error, "msg", "") == "Extra data":
            yield from _json_lines(path)
            return
        line = getattr(error, "lineno", 1)
        raise StepError("bad-data", f"{path}:{line}: {_json_problem(error)}") from None
    if isinstance(document, dict):
        lists = [document[key] for key in _ROW_LISTS if isinstance(document.get(key), list)]
        if lists:
            document = lists[0]
    for number, value in enumerate(as_list(document), 1):
        yield Row(f"{path}, row {number}", value)


def _csv_header(path: Path, stream: TextIO) -> tuple[int, str, list[str]]:
    """The header's line, delimiter and names. Spreadsheets put titles and `sep=` above it."""
    usual = ","
    if _suffix(path) == ".tsv":
        usual = "\t"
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
    ".jsonl": _json_lines,
    ".ndjson": _json_lines,
    ".json": _json_document,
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
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        raise StepError("bad-data", f"cannot read {path}: {error}") from None
