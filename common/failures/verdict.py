"""The first cause in a log, rather than its last symptom."""

import codecs
import gzip
import re
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from io import BufferedReader
from itertools import chain

from .catalogue import UNKNOWN, Mode
from .lines import Clue, Weight, clue_in
from .sieve import Line, Sieve, blocks

# `element.sh` says this at each start. A requeued element goes on in the same log.
_START = re.compile(rb"draftline: (?:job \S+ starts on|\S+ starts again)")
_EVIDENCE_LINES = 4
_KEPT_ERRORS = 50
# Errors this close to each other belong to one event.
_NEAR_LINES = 200
_MESSAGE_LINES = 4


@dataclass(frozen=True)
class Verdict:
    mode: Mode | None
    clues: list[Clue]
    """The evidence, with the deciding line first. With no mode, the likeliest lines."""
    may_retry: bool = False
    """Whether the cause is one that passes, and nothing in the log speaks against that."""
    last_lines: list[Line] = field(default_factory=list)

    @property
    def cause(self) -> str:
        return self.mode.id if self.mode else UNKNOWN

    @property
    def is_sure(self) -> bool:
        return self.mode is not None and not (self.clues and self.clues[0].weight == Weight.HINT)

    @property
    def rank(self) -> int | None:
        return next((clue.rank for clue in self.clues if clue.rank is not None), None)


def _wording(line: Line) -> str:
    """Ranks say the same thing, with other prefixes and numbers."""
    return re.sub(r"[\d\W]+", "", line.text)[-60:]


def _distinct(clues: Iterable[Clue]) -> list[Clue]:
    first: dict[str, Clue] = {}
    for clue in clues:
        first.setdefault(_wording(clue.line), clue)
    return list(first.values())[:_EVIDENCE_LINES]


class _Clues:
    """The first few of each mode, and of the errors that no mode knows the first and the last."""

    def __init__(self) -> None:
        self._first: dict[tuple[str, Weight], list[Clue]] = {}
        self._last: deque[Clue] = deque(maxlen=_KEPT_ERRORS)
        self._message_ends = 0

    def read(self, line: Line) -> None:
        clue = clue_in(line, continues=line.number < self._message_ends)
        if clue is None:
            return
        if clue.weight in (Weight.EXCEPTION, Weight.VAGUE_CODE):
            self._message_ends = line.number + _MESSAGE_LINES
        kept = self._first.setdefault((clue.mode.id if clue.mode else "", clue.weight), [])
        if len(kept) < _KEPT_ERRORS:
            kept.append(clue)
        elif clue.weight == Weight.EXCEPTION:
            self._last.append(clue)

    def by_weight(self) -> list[Clue]:
        clues = [*(clue for kept in self._first.values() for clue in kept), *self._last]
        return sorted(clues, key=lambda clue: (clue.weight, clue.line.number))


def _is_overtaken(hint: Clue, error: Clue) -> bool:
    """A hint follows from an error just before it, or of a rank. A much later one outlived it."""
    gap = hint.line.number - error.line.number
    return gap < -_NEAR_LINES or (gap > 0 and (gap < _NEAR_LINES or error.rank is not None))


def _gives_way(clue: Clue, mode: Mode, clues: list[Clue]) -> bool:
    for other in clues:
        if other.mode and other.mode is not mode and other.weight <= clue.weight:
            far_later = other.line.number > clue.line.number + _NEAR_LINES
            if other.mode.id in mode.yields_to or (mode.may_be_survived and far_later):
                return True
    return False


def _deciding(clues: list[Clue]) -> Clue | None:
    errors = [clue for clue in clues if clue.weight in (Weight.EXCEPTION, Weight.VAGUE_CODE)]
    for clue in clues:
        if not clue.mode or (clue.weight > Weight.CODE and _gives_way(clue, clue.mode, clues)):
            continue
        if clue.weight != Weight.HINT or not any(_is_overtaken(clue, error) for error in errors):
            return clue
    return None


def _likeliest(clues: list[Clue]) -> list[Clue]:
    """The last event in the log, from its first error on."""
    errors = [clue for clue in clues if clue.weight == Weight.EXCEPTION]
    event = errors[-1:]
    for error in reversed(errors[:-1]):
        if event[0].line.number - error.line.number < _NEAR_LINES or error.rank is not None:
            event.insert(0, error)
    others = [clue for clue in clues if not clue.mode and clue.weight > Weight.EXCEPTION]
    return event or others or clues


def _verdict(clues: list[Clue]) -> Verdict:
    first = _deciding(clues)
    if first is None or first.mode is None:
        return Verdict(None, _distinct(_likeliest(clues)))
    support = [clue for clue in clues if clue.mode is first.mode]
    if first.weight == Weight.VAGUE_CODE:
        support += _likeliest(clues)
    elif first.weight == Weight.HINT:
        after = range(first.line.number, first.line.number + _MESSAGE_LINES)
        support += [c for c in clues if c.weight == Weight.EXCEPTION and c.line.number in after]
    lasting = any(c.mode and c.mode.retry == "never" and c.weight <= Weight.SIGN for c in clues)
    may_retry = first.mode.retry == "automatic" and not lasting
    return Verdict(first.mode, _distinct([first, *support]), may_retry)


def read_log(chunks: Iterable[bytes]) -> Verdict:
    """Only what follows the last start of the element counts."""
    sieve, clues = Sieve(), _Clues()
    for block in blocks(chunks):
        start = max((match.start() for match in _START.finditer(block)), default=None)
        if start:
            deque(sieve.sift(block[:start]), maxlen=0)
        if start is not None:
            sieve.forget()
            clues = _Clues()
        for line in sieve.sift(block[start:]):
            clues.read(line)
    return replace(_verdict(clues.by_weight()), last_lines=sieve.last_lines()[-_EVIDENCE_LINES:])


_CHUNK_BYTES = 2**20


def chunks_of(file: BufferedReader) -> Iterator[bytes]:
    """Unpacked if it is gzip, and as UTF-8 if it is UTF-16, as PowerShell writes it."""
    stream = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
    first = stream.read(_CHUNK_BYTES)
    chunks = chain([first], iter(lambda: stream.read(_CHUNK_BYTES), b""))
    if first.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return (text.encode() for text in codecs.iterdecode(chunks, "utf-16", "replace"))
    return chunks
