"""Read JSON Lines, and JSON documents that hold a list of rows."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import TextIO

from ...errors import StepError
from ..columns import names_prompts, shown
from . import base
from .base import DataFile, Row, held_to_limit, numbered_lines, too_long

MAX_JSON_CHARACTERS = 2**30
_ROW_LISTS = ("data", "rows", "prompts", "items", "examples")
_CHUNK_CHARACTERS = 2**13
# A row of a list must be parsed to find its end. This many times the limit can still be skipped.
_SKIPPED_LIMITS = 4
_NOT_SPACE = re.compile(r"[^ \t\n\r\x1a]")
_TRAILING_COMMA = "remove the comma before the bracket"
_DECODER = json.JSONDecoder()


def _cause(error: json.JSONDecodeError) -> str:
    """The parser's own words, unless the fault is one that people often make."""
    before, rest = error.doc[: error.pos].rstrip(), error.doc[error.pos : error.pos + 3]
    cause = error.msg.removesuffix(" at")
    if rest == "```":
        cause = "remove Markdown's code fence"
    elif rest.startswith(("//", "/*", "#")):
        cause = "remove the comment"
    elif rest.startswith("'"):
        cause = "use double quotes"
    elif before.endswith(",") and rest.startswith(("]", "}")):
        cause = _TRAILING_COMMA
    return f"not valid JSON: {cause}"


def _problem(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"{_cause(error)} at column {error.colno}"
    if isinstance(error, RecursionError):
        return "the JSON is nested too deeply"
    return str(error)


def _is_row(value: object, column: str | None) -> bool:
    return isinstance(value, dict) and names_prompts(value, column)


def _is_list_of_rows(value: object, column: str | None) -> bool:
    return isinstance(value, list) and bool(value) and _is_row(value[0], column)


def line_rows(file: DataFile) -> Iterator[Row]:
    """A row on each line. A file that starts as a list, or as jq prints rows, is read as that."""
    name, is_first = str(file.path), True
    with file.open() as stream:
        for number, line in numbered_lines(stream):
            place = f"{name}:{number}"
            if line is None:
                yield too_long(place)
                continue
            try:
                row = Row(place, json.loads(line), "", file.folder)
            except (ValueError, RecursionError) as error:
                row = Row(place, problem=_problem(error))
            if is_first and (
                line.strip() in ("[", "{") or _is_list_of_rows(row.value, file.column)
            ):
                yield from _streamed_rows(file)
                return
            is_first = False
            yield row


class _Decoder:
    """Decodes a list of rows, or one row after another, and holds little more than one of them."""

    def __init__(self, file: DataFile, stream: TextIO) -> None:
        self._file, self._stream = file, stream
        self._text, self._at = "", 0
        self._lines_before, self._columns_before = 0, 0

    def _read_more(self) -> bool:
        done, rest = self._text[: self._at], self._text[self._at :]
        more = self._stream.read(max(_CHUNK_CHARACTERS, len(rest)))
        if more:
            self._lines_before += done.count("\n")
            if "\n" in done:
                self._columns_before = 0
            self._columns_before += len(done) - done.rfind("\n") - 1
            self._text, self._at = rest + more, 0
        return bool(more)

    def _failure(self, cause: str, at: int) -> StepError:
        line = self._lines_before + self._text.count("\n", 0, at) + 1
        column = at - self._text.rfind("\n", 0, at)
        if line == self._lines_before + 1:
            column += self._columns_before
        return StepError("bad-data", f"{self._file.path}:{line}: {cause} at column {column}")

    def _next_character(self) -> str:
        """Move to the next character that is no space. It is empty at the end of the file."""
        while True:
            match = _NOT_SPACE.search(self._text, self._at)
            if match:
                self._at = match.start()
                return match[0]
            self._at = len(self._text)
            if not self._read_more():
                return ""

    def _entry(self, place: str) -> Row:
        while len(self._text) - self._at <= _SKIPPED_LIMITS * base.MAX_ROW_CHARACTERS:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                may_be_cut = "Unterminated" in error.msg or error.pos > len(self._text) - 16
                if may_be_cut and self._read_more():
                    continue
                raise self._failure(_cause(error), error.pos) from None
            except (ValueError, RecursionError) as error:
                raise self._failure(_problem(error), self._at) from None
            # A number may go on in the next chunk.
            if end > len(self._text) - 16 and self._read_more():
                continue
            size, self._at = end - self._at, end
            if size > base.MAX_ROW_CHARACTERS:
                return too_long(place)
            return Row(place, value, "", self._file.folder)
        cause = f"{too_long(place).problem}, and too long to find the next one; it starts"
        raise self._failure(cause, self._at)

    def _listed_rows(self) -> Iterator[Row]:
        self._at += 1
        for number in itertools.count(1):
            if self._next_character() == "]":
                break
            if number > 1:
                if self._next_character() != ",":
                    raise self._failure("not valid JSON: Expecting ',' or ']'", self._at)
                self._at += 1
                if self._next_character() == "]":
                    raise self._failure(f"not valid JSON: {_TRAILING_COMMA}", self._at)
            yield self._entry(f"{self._file.path}, row {number}")
        self._at += 1
        if self._next_character():
            raise self._failure("the file must hold one list of rows, but goes on", self._at)

    def rows(self) -> Iterator[Row]:
        if self._next_character() == "[":
            yield from self._listed_rows()
        numbers = itertools.count(1)
        while self._next_character():
            yield self._entry(f"{self._file.path}, row {next(numbers)}")


def _streamed_rows(file: DataFile) -> Iterator[Row]:
    with file.open() as stream:
        yield from _Decoder(file, stream).rows()


def _rows_in(document: object, file: DataFile) -> list[object]:
    """The rows of a document that is no list, such as {"version": 2, "data": [...]}."""
    if not isinstance(document, dict):
        return [document]
    lists = [key for key in _ROW_LISTS if isinstance(document.get(key), list)]
    others = [key for key, value in document.items() if _is_list_of_rows(value, file.column)]
    if not lists and _is_row(document, file.column):
        return [document]
    keys = sorted(dict.fromkeys(lists + others), key=lambda key: key not in (*lists, "train"))
    for key in keys[1:]:
        file.warn(f"{file.path}: the rows under {shown(keys[0])} are read, and not {shown(key)}")
    if keys:
        return list(document[keys[0]])
    if len(document) > 1 and all(_is_row(value, file.column) for value in document.values()):
        return list(document.values())
    return [document]


def _whole_document_rows(file: DataFile) -> Iterator[Row]:
    with file.open() as stream:
        chunks, size = [], 0
        for chunk in iter(lambda: stream.read(_CHUNK_CHARACTERS), ""):
            chunks.append(chunk)
            size += len(chunk)
            if size > MAX_JSON_CHARACTERS:
                raise StepError(
                    "bad-data",
                    f"{file.path}: a .json file that is no list is read whole, and may have "
                    f"{MAX_JSON_CHARACTERS:,} characters. Save it as .jsonl, with a row on each "
                    "line.",
                )
    try:
        document = json.loads("".join(chunks).rstrip("\x1a"))
    except (ValueError, RecursionError) as error:
        if getattr(error, "msg", "") == "Extra data":
            yield from line_rows(file)
            return
        line = getattr(error, "lineno", 1)
        raise StepError("bad-data", f"{file.path}:{line}: {_problem(error)}") from None
    for number, value in enumerate(_rows_in(document, file), 1):
        yield held_to_limit(f"{file.path}, row {number}", value, file.folder)


def _layout(file: DataFile) -> str:
    """`lines`, `list` or `whole`. `datasets` and pandas write JSON Lines as `.json` too."""
    most = min(base.MAX_ROW_CHARACTERS, (file.most_bytes or 2**40) // 8)
    with file.open() as stream:
        lines = filter(str.strip, iter(lambda: stream.readline(most), ""))
        first = next(lines, "")
        if first.endswith("\n") and next(lines, "").strip("\x1a"):
            try:
                json.loads(first)
                return "lines"
            except (ValueError, RecursionError):
                pass
    if not first:
        return "lines"
    if first.lstrip().startswith("["):
        return "list"
    return "whole"


def document_rows(file: DataFile) -> Iterator[Row]:
    layout = _layout(file)
    if layout == "lines":
        yield from line_rows(file)
    elif layout == "list":
        yield from _streamed_rows(file)
    else:
        yield from _whole_document_rows(file)
