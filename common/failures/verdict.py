"""Read a log, and name its first cause rather than its last symptom."""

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
from .sieve import Line, Sieve, blocks, with_end_apart

# `element.sh` says this at each start. A requeued element goes on in the same log.
_START = re.compile(rb"draftline: (?:job \S+ starts on|\S+ starts again)")
_EVIDENCE_LINES = 4
_KEPT_ERRORS = 50
# Errors this close to each other belong to one event.
_NEAR_LINES = 200
_MESSAGE_LINES = 4
# A passage is an error with a few of the lines above it: mostly its innermost frames.
_PASSAGE_LINES = 5
_PASSAGE_SPAN = 20
_CHUNK_BYTES = 2**20
_GZIP_MAGIC = b"\x1f\x8b"


@dataclass(frozen=True)
class Verdict:
    """What one log says about why its program failed."""

    mode: Mode | None
    clues: list[Clue]
    """The evidence, with the deciding line first. With no mode, the likeliest lines."""
    may_retry: bool = False
    """Whether the cause is transient, and nothing in the log speaks against that."""
    last_lines: list[Line] = field(default_factory=list)

    @property
    def cause(self) -> str:
        if self.mode:
            return self.mode.id
        return UNKNOWN

    @property
    def is_sure(self) -> bool:
        """Whether the cause is proved, and not only suggested by a symptom."""
        return self.mode is not None and self.clues[0].weight != Weight.HINT

    @property
    def rank(self) -> int | None:
        """The first rank that the evidence names."""
        for clue in self.clues:
            if clue.rank is not None:
                return clue.rank
        return None


def _distinct(clues: Iterable[Clue]) -> list[Clue]:
    """The first few clues, without the repeats that other ranks print."""
    by_wording: dict[str, Clue] = {}
    for clue in clues:
        wording = re.sub(r"[\d\W]+", "", clue.line.text)[-60:]
        by_wording.setdefault(wording, clue)
    return list(by_wording.values())[:_EVIDENCE_LINES]


class _Clues:
    """A log's clues in bounded memory: the first of each kind, and the last unknown exceptions."""

    def __init__(self) -> None:
        self._first: dict[tuple[str, str, Weight], list[Clue]] = {}
        self._last: deque[Clue] = deque(maxlen=_KEPT_ERRORS)
        self._recent: deque[Line] = deque(maxlen=_PASSAGE_LINES)
        self._message_ends = 0

    def read(self, line: Line) -> None:
        above = [each.text for each in self._recent if line.number - each.number < _PASSAGE_SPAN]
        self._recent.append(line)
        clue = clue_in(line, line.number < self._message_ends, above)
        if clue is None:
            return
        if clue.weight in (Weight.EXCEPTION, Weight.VAGUE_CODE):
            self._message_ends = line.number + _MESSAGE_LINES
        kind = (UNKNOWN, "", clue.weight)
        if clue.mode:
            kind = (clue.mode.id, clue.mode.variant, clue.weight)
        kept = self._first.setdefault(kind, [])
        if len(kept) < _KEPT_ERRORS:
            kept.append(clue)
        elif clue.weight == Weight.EXCEPTION:
            self._last.append(clue)

    def by_weight(self) -> list[Clue]:
        """The weightiest first, and those of one weight in the log's order."""
        clues = chain(*self._first.values(), self._last)
        return sorted(clues, key=lambda clue: (clue.weight, clue.line.number))


def _is_overtaken(hint: Clue, error: Clue) -> bool:
    """Whether an unknown error explains the failure better than a hint does."""
    if error.line.number > hint.line.number + _NEAR_LINES:
        # The program went on long after the hint.
        return True
    if error.line.number >= hint.line.number:
        return False
    # The hint follows from the error. Other ranks may notice a rank's death much later.
    return hint.line.number - error.line.number < _NEAR_LINES or error.rank is not None


def _gives_way(clue: Clue, mode: Mode, clues: list[Clue]) -> bool:
    """Whether the log shows, at least as surely, another cause that wins over this one."""
    for other in clues:
        if other.mode is None or other.mode.id == mode.id or other.weight > clue.weight:
            continue
        if other.mode.id in mode.yields_to:
            return True
        if mode.may_be_survived and other.line.number > clue.line.number + _NEAR_LINES:
            return True
    return False


def _deciding(clues: list[Clue]) -> Clue | None:
    """The weightiest and earliest clue that nothing else in the log overrules."""
    errors = [clue for clue in clues if clue.weight in (Weight.EXCEPTION, Weight.VAGUE_CODE)]
    for clue in clues:
        if clue.mode is None:
            continue
        if clue.weight > Weight.CODE and _gives_way(clue, clue.mode, clues):
            continue
        if clue.weight == Weight.HINT and any(_is_overtaken(clue, error) for error in errors):
            continue
        return _most_specific(clue, clue.mode, clues)
    return None


def _most_specific(deciding: Clue, mode: Mode, clues: list[Clue]) -> Clue:
    """A line nearby that shows which variant of the mode it is, or else the deciding line.

    pyxis, for one, first says that an import failed, and then quotes what the registry answered.
    """
    if mode.variant:
        return deciding
    for clue in clues:
        is_near = abs(clue.line.number - deciding.line.number) < _NEAR_LINES
        if is_near and clue.mode and clue.mode.variant and clue.mode.id == mode.id:
            return replace(clue, weight=deciding.weight)
    return deciding


def _likeliest(clues: list[Clue]) -> list[Clue]:
    """What to show when no mode fits: the last event in the log, from its first exception on."""
    errors = [clue for clue in clues if clue.weight == Weight.EXCEPTION]
    event = errors[-1:]
    for error in reversed(errors[:-1]):
        if event[0].line.number - error.line.number < _NEAR_LINES or error.rank is not None:
            event.insert(0, error)
    others = [clue for clue in clues if not clue.mode and clue.weight > Weight.EXCEPTION]
    return event or others or clues


def _evidence(deciding: Clue, mode: Mode, clues: list[Clue]) -> list[Clue]:
    """The deciding clue, and those that support it."""
    evidence = [deciding]
    evidence += [clue for clue in clues if clue.mode and clue.mode.id == mode.id]
    if deciding.weight == Weight.VAGUE_CODE:
        evidence += _likeliest(clues)
    elif deciding.weight == Weight.HINT:
        message = range(deciding.line.number, deciding.line.number + _MESSAGE_LINES)
        for clue in clues:
            if clue.weight == Weight.EXCEPTION and clue.line.number in message:
                evidence.append(clue)
    return _distinct(evidence)


def _proves_lasting_cause(clue: Clue, transient: Mode) -> bool:
    """Whether the clue proves a cause that no retry cures, and that the transient one lacks."""
    if clue.mode is None or clue.weight > Weight.SIGN or clue.mode.retry != "never":
        return False
    return transient.id != clue.mode.id and transient.id not in clue.mode.yields_to


def _verdict(clues: list[Clue]) -> Verdict:
    deciding = _deciding(clues)
    if deciding is None or deciding.mode is None:
        return Verdict(None, _distinct(_likeliest(clues)))
    mode = deciding.mode
    is_lasting = any(_proves_lasting_cause(clue, mode) for clue in clues)
    may_retry = mode.retry == "automatic" and not is_lasting
    return Verdict(mode, _evidence(deciding, mode, clues), may_retry)


def read_log(chunks: Iterable[bytes]) -> Verdict:
    """Give the verdict on a log. Only what follows the last start of the element counts."""
    sieve, clues = Sieve(), _Clues()
    for block, is_end in with_end_apart(blocks(chunks)):
        starts = [match.start() for match in _START.finditer(block)]
        if starts:
            # The sieve must still count the lines of earlier starts.
            list(sieve.sift(block[: starts[-1]]))
            sieve.forget()
            clues = _Clues()
            block = block[starts[-1] :]
        for line in sieve.sift(block, is_end):
            clues.read(line)
    verdict = _verdict(clues.by_weight())
    return replace(verdict, last_lines=sieve.last_lines()[-_EVIDENCE_LINES:])


def chunks_of(file: BufferedReader) -> Iterator[bytes]:
    """Read a log file in chunks. gzip is unpacked, and PowerShell's UTF-16 becomes UTF-8."""
    stream: BufferedReader | gzip.GzipFile = file
    if file.peek(2).startswith(_GZIP_MAGIC):
        stream = gzip.GzipFile(fileobj=file)
    first = stream.read(_CHUNK_BYTES)
    chunks = chain([first], iter(lambda: stream.read(_CHUNK_BYTES), b""))
    if first.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return (text.encode() for text in codecs.iterdecode(chunks, "utf-16", "replace"))
    return chunks
