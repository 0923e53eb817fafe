"""Which samples each rank takes in each forward pass of a step."""

import heapq
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ...data.samples import SampleIndex
from .order import Row, RowOrder

# A token without loss costs only the fusion, a key and a value.
_CONTEXT_COST = 0.05


def cost(samples: Sequence[int], index: SampleIndex) -> float:
    return sum(index.supervised[n] + _CONTEXT_COST * index.lengths[n] for n in samples)


def deal(rows: Sequence[Row], hands: int, index: SampleIndex) -> list[Row]:
    """The samples of these rows in `hands` lots of about equal cost, the costliest first.

    Rows of equal length differ in their share of answer, and a step lasts as long as its slowest
    rank. Samples attend only to themselves, so moving one changes no gradient.
    """
    plain = [[n for row in rows[hand::hands] for n in row] for hand in range(hands)]
    even: list[Row] = [[] for _ in range(hands)]
    loads = [(0.0, hand) for hand in range(hands)]
    for price, n in sorted(((cost([n], index), n) for row in rows for n in row), reverse=True):
        load, hand = loads[0]
        even[hand].append(n)
        heapq.heapreplace(loads, (load + price, hand))
    best = min(plain, even, key=lambda lots: max(cost(lot, index) for lot in lots))
    return sorted(best, key=lambda lot: -cost(lot, index))


@dataclass(frozen=True)
class Pass:
    samples: Row
    weight: float
    """One over the supervised tokens of the whole step, or 0 for a rank with nothing to do."""
    step_tokens: int
    step_end: int
    """The position in the order of rows after this step."""
    is_last: bool


@dataclass(frozen=True)
class Plan:
    """The shape of a step. Every rank works out the same, so they never need to confer."""

    order: RowOrder
    index: SampleIndex
    ranks: int
    rows_per_pass: int
    passes_per_step: int

    @property
    def rows_per_step(self) -> int:
        return self.ranks * self.rows_per_pass * self.passes_per_step

    def passes(self, rank: int, first_row: int, last_row: int) -> Iterator[Pass]:
        for start in range(first_row, last_row, self.rows_per_step):
            end = min(start + self.rows_per_step, last_row)
            rows = [self.order.row(position) for position in range(start, end)]
            tokens = sum(self.index.supervised[n] for row in rows for n in row)
            count = math.ceil(len(rows) / self.ranks / self.rows_per_pass)
            lots = deal(rows, count * self.ranks, self.index)[rank :: self.ranks]
            for number, lot in enumerate(lots, 1):
                # A rank that a short last step leaves idle must still join the reduction.
                yield Pass(lot or rows[0][:1], bool(lot) / tokens, tokens, end, number == count)
