"""Which samples train, and in which rows and order. A function of the index and the seed alone."""

import bisect
import functools
import itertools
import math
import random
from collections.abc import Sequence

from ...data.samples import SampleIndex
from ...errors import StepError

Row = list[int]

_MOST_HELD_OUT = 512


def split(index: SampleIndex, held_out_share: float) -> tuple[list[int], list[int]]:
    """Training and held-out samples. By key, so turns and duplicates never straddle the split."""
    keys = sorted(set(index.keys))
    if len(keys) < 2:
        raise StepError(
            "bad-data", "the dump holds one distinct conversation; training and its check need two"
        )
    count = min(max(round(len(keys) * held_out_share), 1), _MOST_HELD_OUT, len(keys) - 1)
    held_out = set(keys[:count])
    return (
        [number for number, key in enumerate(index.keys) if key not in held_out],
        [number for number, key in enumerate(index.keys) if key in held_out],
    )


def pack(samples: Sequence[int], lengths: Sequence[int], row_length: int) -> list[Row]:
    """Put each sample, in turn, in the fullest row that has room for it."""
    rows: list[Row] = []
    rooms: list[tuple[int, int]] = []
    shortest = min(lengths[sample] for sample in samples)
    for sample in samples:
        at = bisect.bisect_left(rooms, (lengths[sample], 0))
        room, row = rooms.pop(at) if at < len(rooms) else (row_length, len(rows))
        if row == len(rows):
            rows.append([])
        rows[row].append(sample)
        if room - lengths[sample] >= shortest:
            bisect.insort(rooms, (room - lengths[sample], row))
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
