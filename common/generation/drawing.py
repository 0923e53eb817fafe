"""Draw a seeded sample from each source of a mix, in one pass and with no duplicates.

Each prompt gets a rank, which is a seeded hash of its content, and a sample is the prompts of the
lowest ranks. So it comes from the whole source, whatever the order of the rows, and a larger sample
contains a smaller one. Equal prompts have equal ranks, which is how duplicates are found.

Memory holds a few numbers for each row. The rows that may still be drawn wait in a file.
"""

import hashlib
import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from dataclasses import dataclass
from typing import IO

import numpy
from numpy.typing import NDArray

from ..formats.prepared import line_of, prompt_of
from ..prompts.prompt_set import Prompt

Numbers = NDArray[numpy.uint64]
_CHUNK_ROWS = 256
_NO_NUMBERS: Numbers = numpy.zeros(0, numpy.uint64)


def rank_of(prompt: Prompt, seed: int, with_answers: bool) -> int:
    """Prompts are equal if they differ only in spacing, or in answers that will be replaced."""
    said = [str(seed)]
    for message in prompt.messages:
        if message["role"] == "assistant" and not with_answers:
            continue
        said.append(message["role"])
        if isinstance(message["content"], str):
            said.append(" ".join(message["content"].split()))
        else:
            said.append(json.dumps(message["content"]))
        if "tools" in message:
            said.append(json.dumps(message["tools"]))
    digest = hashlib.blake2b("\n".join(said).encode(), digest_size=8).digest()
    return int.from_bytes(digest)


def _are_in(ranks: Numbers, known: Numbers) -> NDArray[numpy.bool_]:
    """Which of the `ranks` are among those in `known`, which is sorted."""
    if not len(known):
        return numpy.zeros(len(ranks), bool)
    places = numpy.minimum(numpy.searchsorted(known, ranks), len(known) - 1)
    return numpy.equal(known[places], ranks)


class _Lowest:
    """The `most` lowest distinct ranks so far, each with the place of its first row."""

    def __init__(self, most: int | None) -> None:
        self._most = most
        self._ranks, self._offsets = [_NO_NUMBERS], [_NO_NUMBERS]
        self._count = 0
        self.highest = numpy.uint64(2**64 - 1)
        """No row of a higher rank can be among them any more."""

    def add(self, ranks: Numbers, offsets: Sequence[int]) -> None:
        self._ranks.append(ranks)
        self._offsets.append(numpy.array(offsets, numpy.uint64))
        self._count += len(ranks)
        if self._most and self._count > 2 * self._most:
            self.offsets()

    def offsets(self) -> Numbers:
        """In the order of their ranks."""
        ranks, firsts = numpy.unique(numpy.concatenate(self._ranks), return_index=True)
        self._ranks = [ranks[: self._most]]
        self._offsets = [numpy.concatenate(self._offsets)[firsts[: self._most]]]
        self._count = len(self._ranks[0])
        if self._count == self._most:
            self.highest = self._ranks[0][-1]
        return self._offsets[0]


@dataclass(frozen=True)
class Scan:
    """What one pass over a source has found."""

    usable: int
    in_benchmark: int
    duplicates: int
    """Of an earlier row, in this source or in one before it."""
    available: int
    """The rows that can be drawn. Those that were drawn before are not among them."""
    offsets: Numbers
    """Where the first of those wait, in the order in which they are drawn."""


class Drawing:
    """Give it the sources in turn, and then take prompts from them.

    `drawn` are the prompts that a smaller sample already has, and `avoided` the keys of the
    benchmark's. `waiting` is an empty file.
    """

    def __init__(
        self,
        rank: Callable[[Prompt], int],
        drawn: Iterable[Prompt],
        avoided: Set[int],
        waiting: IO[bytes],
    ) -> None:
        self._rank, self._avoided, self._waiting = rank, avoided, waiting
        self._drawn = numpy.sort(numpy.fromiter(map(rank, drawn), numpy.uint64))
        self._earlier = _NO_NUMBERS

    def scan(self, prompts: Iterator[Prompt], most: int | None) -> Scan:
        """Read a source, of which at most `most` prompts will be taken."""
        lowest, seen = _Lowest(most), [_NO_NUMBERS]
        usable = in_benchmark = 0
        position = self._waiting.tell()
        while True:
            chunk = list(itertools.islice(prompts, _CHUNK_ROWS))
            if not chunk:
                break
            usable += len(chunk)
            if self._avoided:
                kept = [prompt for prompt in chunk if prompt.key not in self._avoided]
                in_benchmark += len(chunk) - len(kept)
                chunk = kept
            ranks = numpy.fromiter(map(self._rank, chunk), numpy.uint64)
            is_new = ~_are_in(ranks, self._earlier)
            seen.append(ranks[is_new])
            may_be_drawn = is_new & ~_are_in(ranks, self._drawn) & (ranks <= lowest.highest)
            offsets = []
            for prompt in itertools.compress(chunk, may_be_drawn.tolist()):
                offsets.append(position)
                position += self._waiting.write(line_of(prompt))
            lowest.add(ranks[may_be_drawn], offsets)

        distinct = numpy.unique(numpy.concatenate(seen))
        self._earlier = numpy.sort(numpy.concatenate([self._earlier, distinct]))
        available = len(distinct) - int(_are_in(distinct, self._drawn).sum())
        duplicates = usable - in_benchmark - len(distinct)
        return Scan(usable, in_benchmark, duplicates, available, lowest.offsets())

    def take(self, offsets: Sequence[Numbers]) -> Iterator[Prompt]:
        """The prompts at each source's `offsets`, so interleaved that any stretch is a fair mix."""
        places = [(numpy.arange(len(own)) + 0.5) / max(len(own), 1) for own in offsets]
        order = numpy.argsort(numpy.concatenate(places), kind="stable")
        for offset in numpy.concatenate(offsets)[order]:
            self._waiting.seek(int(offset))
            yield prompt_of(self._waiting.readline(), 0)
