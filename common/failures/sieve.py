"""Pick the few lines of a log that are worth a close look, at speed and in constant memory.

Logs repeat themselves, so lines are compared by their shape: what is left without numbers and
bars. A shape is looked at once if it holds no alarming word, and a few times if it does.

Prompts and answers never repeat, and are full of such words. So once a log has had its share of
looks, only its end, and the lines that are marked as a program's error, still get one.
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
        *("too long", "too many", "too much", "too old", "too short", "stale file", "read-only"),
        *("unavailable", "undefined", "mutually", "corrupt", "unexpected", "only support"),
        *('", line ', "_dict["),
    )
)
_MARKS = (
    *(b"Error", b"error:", b"error[", b"ERROR", b"Exception", b"FATAL", b"CRITICAL", b"fatal:"),
    *(
        b'File "',
        b"NCCL",
        b"CUDA",
        b"Killed",
        b"oom-",
        b"oom_",
        b"srun:",
        b"slurmstepd",
        b"[E",
        b": nan",
    ),
    *(b"=nan", b"core dump", b"Assertion"),
)
_LOOKS_AT_A_LOG = 1500
_LAST_BYTES = 2**16
_COLOUR = re.compile(rb"\x1b(\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]{0,200}\x07)")
# Here the number is the alarm, so no shape can stand for these lines.
_ALARMING_FIGURE = re.compile(rb"oss(?:_0)?['\"]? ?[:=] ?'?(?:0(?:\.0+)?(?![.0-9])|-?inf)")

# Progress bars return, or step back, where others end their line.
_BREAKS = bytes.maketrans(b"\r\b\0", b"\n\n\n")
# What differs between two lines of one shape: hexadecimal digits, bars and other non-ASCII text.
_NO_SHAPE = b"0123456789abcdef #=>.,-" + bytes(range(128, 256))
_LOOKS_AT_A_SHAPE = 24
_BLOCK_BYTES = 2**20
_OVERLAP_BYTES = 1000
_END_BYTES = 4000
_MEMORY_BYTES = 16 * 2**20
_BYTES_OF_AN_ENTRY = 100


@dataclass(frozen=True)
class Line:
    """A line of a log, without colour codes."""

    number: int
    """As an editor counts: by line feeds, from 1."""
    text: str


def blocks(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Regroup chunks into blocks of bounded size, each of which ends where a line ends.

    A line that is longer than a block is cut, and its pieces overlap.
    """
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


def with_end_apart(pieces: Iterable[bytes]) -> Iterator[tuple[bytes, bool]]:
    """The same blocks, with the log's last lines as one of their own. Each says if it is that."""
    held = b""
    for block in pieces:
        if len(block) < _LAST_BYTES and len(held) < 2 * _BLOCK_BYTES:
            held += block
            continue
        if held:
            yield held, False
        held = block
    cut = held.rfind(b"\n", 0, max(len(held) - _LAST_BYTES, 0)) + 1
    yield held[:cut], False
    yield held[cut:], True


def _decoded(number: int, raw: bytes) -> Line:
    text = _COLOUR.sub(b"", raw).decode(errors="replace")
    return Line(number, text.strip("\ufeff \t"))


def _offsets(lines: list[bytes]) -> list[int]:
    """Where each line starts, once the lines are joined by one byte."""
    totals = accumulate(map(len, lines), initial=0)
    return [total + breaks for breaks, total in enumerate(totals)]


def _lines_with(words: Iterable[bytes], text: bytes) -> Iterator[int]:
    """For each line and each of the words that it holds: where that word starts."""
    for word in words:
        at = text.find(word)
        while at >= 0:
            yield at
            next_line = text.find(b"\n", at) + 1 or len(text)
            at = text.find(word, next_line)


def _alarming(examples: dict[bytes, bytes]) -> set[bytes]:
    """The shapes whose example holds an alarm. One search for each word covers all of them."""
    text = _COLOUR.sub(b"", b"\n".join(examples.values())).lower()
    found = list(_lines_with(ALARMS, text))
    if not found:
        return set()
    shapes = list(examples)
    offsets = _offsets(text.split(b"\n"))
    return {shapes[bisect_right(offsets, at) - 1] for at in found}


class Sieve:
    """Takes a log's blocks in order, and gives the lines that are worth a close look.

    Loops over all lines of a block use `map` and `compress`, which keeps them out of Python.
    """

    def __init__(self) -> None:
        self._next_number = 1
        self._tail = b""
        self.forget()

    def forget(self) -> None:
        """Treat what follows as a new log."""
        self._looks_left = _LOOKS_AT_A_LOG
        self._forget_shapes()

    def _forget_shapes(self) -> None:
        self._settled: set[bytes] = set()
        self._looks: Counter[bytes] = Counter()
        self._held_bytes = 0

    def _deserves_look(self, shape: bytes) -> bool:
        """Count one more line of this shape, and say whether it is among the first few."""
        self._looks[shape] += 1
        if self._looks[shape] >= _LOOKS_AT_A_SHAPE:
            self._settled.add(shape)
        return self._looks[shape] <= _LOOKS_AT_A_SHAPE

    def _with_alarming_words(self, block: bytes) -> Iterator[int]:
        """The offsets of the lines that hold one of the `ALARMS`."""
        shapes = block.translate(_BREAKS, _NO_SHAPE).split(b"\n")
        fresh = set(shapes) - self._settled
        if not fresh:
            return
        self._held_bytes += sum(map(len, fresh)) + _BYTES_OF_AN_ENTRY * len(fresh)
        lines = block.translate(_BREAKS).split(b"\n")
        is_fresh = map(fresh.__contains__, shapes)
        examples = dict(compress(zip(shapes, lines, strict=True), is_fresh))
        alarming = _alarming(examples)
        self._settled |= fresh - alarming
        if not alarming:
            return
        offsets = _offsets(lines)
        for index in compress(count(), map(alarming.__contains__, shapes)):
            if self._deserves_look(shapes[index]):
                yield offsets[index]

    def _with_alarming_figures(self, block: bytes) -> Iterator[int]:
        """The offsets of the lines that show a loss of zero or infinity."""
        text = b""
        for match in _ALARMING_FIGURE.finditer(block):
            if not text:
                text = block.translate(_BREAKS)
            start = text.rfind(b"\n", 0, match.start()) + 1
            around = text[max(start, match.start() - 8) : match.end() + 8]
            # No line's shape holds a line feed, so these are counted apart.
            if self._deserves_look(b"\n" + around.translate(None, b"123456789")):
                yield start

    def _with_marks(self, block: bytes) -> Iterator[int]:
        """The offsets of the lines that hold one of the `_MARKS`."""
        text = block.translate(_BREAKS) + b"\n"
        for start in sorted({text.rfind(b"\n", 0, at) + 1 for at in _lines_with(_MARKS, text)}):
            shape = text[start : text.index(b"\n", start)].translate(None, _NO_SHAPE)
            self._held_bytes += len(shape) + _BYTES_OF_AN_ENTRY
            if self._deserves_look(b"\n\n" + shape):
                yield start

    def _worth_a_look(self, block: bytes, is_end: bool) -> list[int]:
        worded: list[int] = []
        if self._looks_left or is_end:
            worded = list(self._with_alarming_words(block))
        starts = set(self._with_alarming_figures(block))
        if is_end:
            return sorted(starts.union(worded))
        starts.update(worded[: self._looks_left])
        self._looks_left = max(self._looks_left - len(worded), 0)
        if not self._looks_left:
            starts.update(self._with_marks(block))
        return sorted(starts)

    def sift(self, block: bytes, is_end: bool = False) -> Iterator[Line]:
        """The lines of the next block that are worth a close look."""
        if self._held_bytes > _MEMORY_BYTES:
            self._forget_shapes()
        starts = self._worth_a_look(block, is_end)
        number = self._next_number
        self._next_number += block.count(b"\n")
        self._tail = (self._tail + block[-_END_BYTES:])[-_END_BYTES:]
        if not starts:
            return
        text = block.translate(_BREAKS) + b"\n"
        counted_to = 0
        for start in starts:
            number += block.count(b"\n", counted_to, start)
            counted_to = start
            yield _decoded(number, text[start : text.index(b"\n", start)])

    def last_lines(self) -> list[Line]:
        """The last lines of all that was sifted. Of a progress bar, only its final state."""
        pieces = self._tail.split(b"\n")
        lines = []
        for number, piece in enumerate(pieces, self._next_number - len(pieces) + 1):
            line = _decoded(number, piece.rstrip().rpartition(b"\r")[2])
            if line.text:
                lines.append(line)
        return lines
