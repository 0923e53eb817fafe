"""Pick the few lines of a log that are worth a close look, at speed and in constant memory.

Logs repeat themselves, so lines are compared by their shape: what is left without numbers and
bars. A shape is looked at once if it holds no alarming word, and a few times if it does.
"""

import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate, compress, count

ALARMS = tuple(
    word.encode()
    for word in (
        *("error", "fail", "exception", "fatal", "assert", "abort", "unable", "invalid"),
        *("not ", "no ", "n't", "must", "requires", "missing", "unknown", "insufficient"),
        *("kill", "cancel", "preempt", "requeue", "time limit", "timeout", "timed", "timing"),
        *("exceed", "out of", "out_of", "oom", "alloc", "in use", "busy", "denied", "refuse"),
        *("mismatch", "nan", "finite", "inf,", "gated", "restricted", "custom code", "exit"),
        *("larger", "less than", "violates", "prolog", "watchdog", "mask", "-100", "gpu "),
        *("core dump", "segmentation", "unrecognized", "unsupported", "awaiting"),
        *('", line ', "_dict["),
    )
)
_COLOUR = re.compile(rb"\x1b(\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]{0,200}\x07)")
# Here the number is the alarm, so no shape can stand for these lines.
_ALARMING_FIGURE = re.compile(rb"oss(?:_0)?['\"]? ?[:=] ?'?(?:0(?:\.0+)?(?![.0-9])|-?inf)")

# Progress bars return, or step back, where others end their line.
_BREAKS = bytes.maketrans(b"\r\b\0", b"\n\n\n")
_NO_SHAPE = b"0123456789abcdef #=>.,-" + bytes(range(128, 256))
_LOOKS_AT_A_SHAPE = 24
_BLOCK_BYTES = 2**20
_OVERLAP_BYTES = 1000
_END_BYTES = 4000
_MEMORY_BYTES = 16 * 2**20
_BYTES_OF_AN_ENTRY = 100


@dataclass(frozen=True)
class Line:
    number: int
    """As an editor counts: by line feeds, from 1."""
    text: str


def blocks(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Of bounded size, and ending with a line. A line without end is cut, with an overlap."""
    rest = b""
    for chunk in chunks:
        for start in range(0, len(chunk), _BLOCK_BYTES):
            rest += chunk[start : start + _BLOCK_BYTES]
            end = rest.rfind(b"\n") + 1 or rest.rfind(b"\r") + 1
            if end:
                yield rest[:end]
                rest = rest[end:]
            elif len(rest) >= _BLOCK_BYTES:
                yield rest
                rest = rest[-_OVERLAP_BYTES:]
    yield rest


def _line(number: int, raw: bytes) -> Line:
    return Line(number, _COLOUR.sub(b"", raw).decode(errors="replace").strip("\ufeff \t"))


def _starts(lines: list[bytes]) -> list[int]:
    return [total + breaks for breaks, total in enumerate(accumulate(map(len, lines), initial=0))]


def _alarming(examples: dict[bytes, bytes]) -> set[bytes]:
    """The shapes whose example holds an alarm. One search for each word covers all of them."""
    text = _COLOUR.sub(b"", b"\n".join(examples.values())).lower()
    found = []
    for word in ALARMS:
        at = text.find(word)
        while at >= 0:
            found.append(at)
            at = text.find(word, text.find(b"\n", at) + 1 or len(text))
    if not found:
        return set()
    shapes, starts = list(examples), _starts(text.split(b"\n"))
    return {shapes[bisect_right(starts, at) - 1] for at in found}


class Sieve:
    def __init__(self) -> None:
        self._first_number, self._end = 1, b""
        self.forget()

    def forget(self) -> None:
        self._settled: set[bytes] = set()
        self._looks: Counter[bytes] = Counter()
        self._held = 0

    def _take(self, shape: bytes) -> bool:
        self._looks[shape] += 1
        if self._looks[shape] >= _LOOKS_AT_A_SHAPE:
            self._settled.add(shape)
        return self._looks[shape] <= _LOOKS_AT_A_SHAPE

    def _by_words(self, block: bytes) -> Iterator[int]:
        """Where the lines to look at start."""
        shapes = block.translate(_BREAKS, _NO_SHAPE).split(b"\n")
        fresh = set(shapes) - self._settled
        if not fresh:
            return
        self._held += sum(map(len, fresh)) + _BYTES_OF_AN_ENTRY * len(fresh)
        lines = block.translate(_BREAKS).split(b"\n")
        is_fresh = map(fresh.__contains__, shapes)
        alarming = _alarming(dict(compress(zip(shapes, lines, strict=True), is_fresh)))
        self._settled |= fresh - alarming
        starts = _starts(lines) if alarming else []
        if alarming:
            for at in compress(count(), map(alarming.__contains__, shapes)):
                if self._take(shapes[at]):
                    yield starts[at]

    def _by_figures(self, block: bytes) -> Iterator[int]:
        flat = b""
        for match in _ALARMING_FIGURE.finditer(block):
            flat = flat or block.translate(_BREAKS)
            start = flat.rfind(b"\n", 0, match.start()) + 1
            around = flat[max(start, match.start() - 8) : match.end() + 8]
            if self._take(b"\n" + around.translate(None, b"123456789")):
                yield start

    def last_lines(self) -> list[Line]:
        """Of what was sifted. Of a progress bar, what it showed last."""
        pieces = self._end.split(b"\n")
        numbered = enumerate(pieces, self._first_number - len(pieces) + 1)
        lines = (_line(n, piece.rstrip().rpartition(b"\r")[2]) for n, piece in numbered)
        return [line for line in lines if line.text]

    def sift(self, block: bytes) -> Iterator[Line]:
        if self._held > _MEMORY_BYTES:
            self.forget()
        starts = sorted({*self._by_words(block), *self._by_figures(block)})
        flat = block.translate(_BREAKS) + b"\n" if starts else b""
        number, counted = self._first_number, 0
        self._first_number += block.count(b"\n")
        self._end = (self._end + block[-_END_BYTES:])[-_END_BYTES:]
        for start in starts:
            number, counted = number + block.count(b"\n", counted, start), start
            yield _line(number, flat[start : flat.index(b"\n", start)])
