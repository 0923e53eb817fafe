"""Read CSV and TSV, as spreadsheets, pandas and databases write them."""

import csv
import itertools
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple, Self, TextIO

from ...errors import StepError
from ..columns import MAIN_COLUMNS, QUESTION_COLUMNS, decoded, names_prompts, shown
from ..content import MEDIA_COLUMNS
from . import base
from .base import DataFile, Row, format_of, numbered_lines, too_long
from .quoting import are_whole_rows, opens_a_quote, quoting_of

_HEADER_SEARCH_LINES = 20
_LOOKAHEAD_CHARACTERS = 2**17


class NoHeaderError(StepError):
    """The table has no column of prompts."""


class _TooLongError(Exception):
    """The lines of a record have passed the limit on a row."""


class _Header(NamedTuple):
    number: int
    text: str
    delimiter: str
    names: list[str]

    @property
    def filled(self) -> list[str]:
        return [name.strip().lower() for name in self.names if name.strip()]


def _as_header(number: int, line: str, file: DataFile) -> _Header | None:
    usual = ","
    if format_of(file.path.name) == ".tsv":
        usual = "\t"
    for delimiter in (usual, ",", ";", "\t", "|"):
        names = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
        if names_prompts(names, file.column):
            return _Header(number, line, delimiter, names)
    return None


def _find_header(file: DataFile) -> _Header:
    """Spreadsheets put titles and `sep=` above the header, and a title may be `Query`."""
    found: _Header | None = None
    lines: dict[int, str] = {}
    with file.open() as stream:
        for number, line in itertools.islice(numbered_lines(stream), _HEADER_SEARCH_LINES):
            lines[number] = (line or "")[: 2**16]
            header = _as_header(number, lines[number], file)
            is_sure = header and (file.column or not set(header.filled).isdisjoint(MAIN_COLUMNS))
            if header and (not found or (is_sure and len(header.filled) > len(found.filled))):
                found = header
                if is_sure:
                    break
    if not lines:
        raise StepError("bad-data", f"{file.path}:1: the file is empty")
    if not found:
        wanted = "a column of prompts, such as `prompt`, `instruction` or `messages`"
        if file.column:
            wanted = f"the column {shown(file.column)}"
        raise NoHeaderError(
            "bad-data",
            f"{file.path}:1: no header names {wanted}; the file starts with "
            f"{next(iter(lines.values()))[:80]!r}. Add a header, or name one of its columns "
            "with `column`.",
        )
    above = [line for number, line in lines.items() if number < found.number]
    if any(line.strip(",;\t| ") and not line.startswith("sep=") for line in above):
        file.warn(
            f"{file.path}:{found.number}: this is the header, and the lines above it are not read"
        )
    for name in found.filled:
        if found.filled.count(name) > 1 and names_prompts([name], file.column):
            raise StepError(
                "bad-data", f"{file.path}:{found.number}: two columns are {shown(name)}; rename one"
            )
    return found


class _Lines:
    """The lines of a table. Those of one record may not pass the limit on a row together."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._ahead: deque[str] = deque()
        self.number = 0
        self.record: list[str] = []
        self._size = 0

    def __iter__(self) -> Self:
        return self

    def _piece(self) -> str:
        """A line, or as much of a line as passes the limit."""
        if self._ahead:
            return self._ahead.popleft()
        return self._stream.readline(base.MAX_ROW_CHARACTERS + 1)

    def __next__(self) -> str:
        line = self._piece()
        if not line:
            raise StopIteration
        self.number += 1
        self.record.append(line)
        self._size += len(line)
        if self._size - line.endswith("\n") > base.MAX_ROW_CHARACTERS:
            raise _TooLongError
        return line

    def start_record(self) -> None:
        self.record, self._size = [], 0

    def skip_record(self, is_quoted: bool) -> bool:
        """Go to the end of a record that is too long. It is False if a quote is never closed."""
        quotes = sum(line.count('"') for line in self.record)
        piece = self.record[-1]
        while piece and (not piece.endswith("\n") or (is_quoted and quotes % 2)):
            self.number += piece.endswith("\n")
            piece = self._piece()
            quotes += piece.count('"')
        return not (is_quoted and quotes % 2)

    def look_ahead(self) -> tuple[list[str], bool]:
        """The next lines, which are still to be read, and whether they are the last."""
        size = 0
        while size < _LOOKAHEAD_CHARACTERS:
            line = self._stream.readline(base.MAX_ROW_CHARACTERS + 1)
            if not line:
                return list(self._ahead), True
            self._ahead.append(line)
            size += len(line)
        return list(self._ahead), False


def _as_list(cell: str) -> object:
    """A cell that holds a list of turns, of parts or of files as that list, and else as text."""
    value = decoded(cell)
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return value
    if isinstance(value, list) and all(isinstance(item, dict) and "type" in item for item in value):
        return value
    return cell


class _Table:
    def __init__(self, file: DataFile, header: _Header, stream: TextIO) -> None:
        self._file, self._header, self._lines = file, header, _Lines(stream)
        # Only a file whose header has them pads its cells with spaces.
        self._is_padded = f"{header.delimiter} " in header.text
        self._is_quoted: bool | None = True
        """None until a TSV file has a cell that starts with a quote."""
        if header.delimiter == "\t" and '"' not in header.text and not self._is_padded:
            self._is_quoted = None
        self._has_whole_lines = False
        listing = (*QUESTION_COLUMNS, *MEDIA_COLUMNS, (file.column or "").strip().lower())
        self._list_names = [name for name in header.names if name.strip().lower() in listing]

    def _decide_quoting(self, line: str, place: str) -> None:
        ahead, is_whole = self._lines.look_ahead()
        quoting = quoting_of([line, *ahead], len(self._header.names), is_whole)
        self._is_quoted = quoting.is_quoted
        if not quoting.is_certain:
            taken = "as part of the text, and each line as a row"
            if quoting.is_quoted:
                taken = "as marks around a cell, and removed"
            self._file.warn(
                f"{place}: a cell starts with a quote, which may be read in two ways. Quotes are "
                f"taken {taken}. If that is wrong, save the file as .csv or .jsonl"
            )

    def _cells(self, place: str) -> list[str]:
        delimiter = self._header.delimiter
        line = next(self._lines).lstrip("\ufeff")
        if self._is_quoted is None and opens_a_quote(line):
            self._decide_quoting(line, place)
        if len(self._header.names) == 1 and self._is_one_cell(line, place):
            return [line.removesuffix("\n")]
        if not self._is_quoted:
            return line.removesuffix("\n").split(delimiter)
        lines = itertools.chain([line], self._lines)
        cells = next(
            csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=self._is_padded)
        )
        record = self._lines.record
        if delimiter == "\t" and record[1:] and are_whole_rows(record, len(self._header.names)):
            self._file.warn(
                f"{place}: quotes join {len(record)} lines into one row, which each look like one"
            )
        return cells

    def _is_one_cell(self, line: str, place: str) -> bool:
        """Whether a table of one column has a comma in its text, as a writer with `;` leaves it."""
        delimiter = self._header.delimiter
        if line.startswith('"') or delimiter not in line.rstrip(f"{delimiter} \n"):
            return False
        if not self._has_whole_lines:
            self._file.warn(
                f"{place}: the header has one column, so lines are not split at {delimiter!r}"
            )
        self._has_whole_lines = True
        return True

    def _unclosed(self, place: str) -> StepError:
        return StepError(
            "bad-data",
            f"{place}: a quote opens here and is not closed properly, so the rows up to line "
            f"{self._lines.number} cannot be told apart",
        )

    def _row(self, place: str, cells: list[str]) -> Row | None:
        names = self._header.names
        if any(cell.strip() for cell in cells[len(names) :]):
            problem = f"{len(cells)} cells under {len(names)} columns"
            return Row(
                place, problem=f"{problem}; quote text that holds {self._header.delimiter!r}"
            )
        if cells == names or not "".join(cells).strip(" \t\x1a"):
            return None
        # The end of Markdown's code fence, whose start stands above the header.
        if cells == ["```"] and self._header.number > 1:
            return None
        value: dict[str, object] = dict(zip(names, cells, strict=False))
        for name in self._list_names:
            if name in value:
                value[name] = _as_list(str(value[name]))
        return Row(place, value, "", self._file.folder)

    def rows(self) -> Iterator[Row]:
        lines, name = self._lines, str(self._file.path)
        while True:
            lines.start_record()
            place = f"{name}:{lines.number + 1}"
            try:
                if lines.number < self._header.number:
                    next(lines)
                    continue
                row = self._row(place, self._cells(place))
            except StopIteration:
                return
            except _TooLongError:
                is_quoted = self._is_quoted
                if is_quoted is None:
                    is_quoted = opens_a_quote(lines.record[0])
                if not lines.skip_record(is_quoted):
                    raise self._unclosed(place) from None
                row = too_long(place)
            except csv.Error as error:
                if len(lines.record) > 1:
                    raise self._unclosed(place) from None
                row = Row(place, problem=f"not valid CSV: {error}")
            if row:
                yield row


def table_rows(file: DataFile) -> Iterator[Row]:
    # The limit on a row is held before the reader sees a line.
    csv.field_size_limit(2**31 - 1)
    header = _find_header(file)
    with file.open() as stream:
        yield from _Table(file, header, stream).rows()
