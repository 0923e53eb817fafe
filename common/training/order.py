"""Pack samples into rows, and order those. Both follow from the lengths and the seed alone."""

import bisect
import functools
import itertools
import math
import random
from collections.abc import Sequence

Row = list[int]
"""A packed sequence: the numbers of the samples that lie end to end in it."""

_WAITING = 512
_SLACK = 0.005


def _best_fill(waiting: Sequence[int], lengths: Sequence[int], capacity: int) -> list[int]:
    """The places in `waiting`, last first, of samples that fill `capacity` best. Early ones win."""
    # Bit n of an entry says whether some of the samples before it add up to n.
    sums, within, enough = [1], (2 << capacity) - 1, capacity - int(capacity * _SLACK)
    for sample in waiting:
        if sums[-1] >> enough:
            break
        sums.append((sums[-1] | sums[-1] << lengths[sample]) & within)
    chosen, total = [], sums[-1].bit_length() - 1
    for place in reversed(range(len(sums) - 1)):
        if not sums[place] >> total & 1:
            chosen.append(place)
            total -= lengths[waiting[place]]
    return chosen


def pack(samples: Sequence[int], lengths: Sequence[int], row_length: int) -> list[Row]:
    """Each row starts with the sample that has waited longest, and is filled from the next."""
    rows: list[Row] = []
    waiting: list[int] = []
    coming = iter(samples)
    while waiting := waiting + list(itertools.islice(coming, _WAITING - len(waiting))):
        first = waiting.pop(0)
        chosen = _best_fill(waiting, lengths, row_length - lengths[first])
        rows.append([first, *(waiting.pop(place) for place in chosen)])
    return rows


class RowOrder:
    """An endless stream of rows, packed anew each epoch. A position in it is one number."""

    def __init__(
        self, samples: Sequence[int], lengths: Sequence[int], row_length: int, seed: int
    ) -> None:
        self._samples, self._lengths, self._row_length = samples, lengths, row_length
        self._seed = seed
        self._epoch = functools.lru_cache(2)(self._pack_epoch)
        self._starts = [0]

    def _pack_epoch(self, epoch: int) -> list[Row]:
        shuffler = random.Random(f"{self._seed}/{epoch}")
        shuffled = shuffler.sample(self._samples, len(self._samples))
        rows = pack(shuffled, self._lengths, self._row_length)
        shuffler.shuffle(rows)
        return rows

    def _start_of(self, epoch: int) -> int:
        while len(self._starts) <= epoch:
            self._starts.append(self._starts[-1] + len(self._epoch(len(self._starts) - 1)))
        return self._starts[epoch]

    def rows_in(self, epochs: float) -> int:
        whole = math.floor(epochs)
        part = (epochs - whole) * len(self._epoch(whole)) if epochs > whole else 0
        return self._start_of(whole) + math.ceil(part)

    def row(self, position: int) -> Row:
        epoch = next(
            epoch
            for epoch in itertools.count(bisect.bisect_right(self._starts, position) - 1)
            if position < self._start_of(epoch + 1)
        )
        return self._epoch(epoch)[position - self._starts[epoch]]
