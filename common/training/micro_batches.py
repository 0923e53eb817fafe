"""Split each optimizer step into micro-batches: the samples of one rank's forward pass."""

import heapq
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ..samples.batch import SampleIndex
from .order import Row, RowOrder

# Of a token without loss, against one with it. It needs only the input projection and its K and V.
_CONTEXT_COST = 0.05


def cost(samples: Sequence[int], index: SampleIndex) -> float:
    """The work of training on these samples, in tokens that carry loss."""
    return sum(index.supervised[n] + _CONTEXT_COST * index.lengths[n] for n in samples)


def balance(rows: Sequence[Row], count: int, index: SampleIndex) -> list[Row]:
    """Share the samples of these rows among `count` micro-batches, the costliest first.

    Rows of equal length differ in their share of answer, and a step lasts as long as its slowest
    rank. Samples attend only to themselves, so moving one changes no gradient.
    """
    plain = [[n for row in rows[batch::count] for n in row] for batch in range(count)]
    even: list[Row] = [[] for _ in range(count)]
    loads = [(0.0, batch) for batch in range(count)]
    for sample_cost, n in sorted(
        ((cost([n], index), n) for row in rows for n in row), reverse=True
    ):
        load, batch = loads[0]
        even[batch].append(n)
        heapq.heapreplace(loads, (load + sample_cost, batch))
    best = min(plain, even, key=lambda batches: max(cost(batch, index) for batch in batches))
    return sorted(best, key=lambda batch: -cost(batch, index))


@dataclass(frozen=True)
class MicroBatch:
    """What one rank computes in one forward and backward pass."""

    samples: Row
    weight: float
    """One over the supervised tokens of the whole step, or 0 for a rank with nothing to do."""
    step_tokens: int
    step_end: int
    """The position in the order of rows after this step."""
    is_last: bool
    """Whether the optimizer steps after it."""


@dataclass(frozen=True)
class StepLayout:
    """The rows of each optimizer step, and their split among ranks and passes.

    Every rank works out the same, so they never need to confer.
    """

    order: RowOrder
    index: SampleIndex
    ranks: int
    rows_per_pass: int
    passes_per_step: int

    @property
    def rows_per_step(self) -> int:
        return self.ranks * self.rows_per_pass * self.passes_per_step

    def micro_batches(self, rank: int, first_row: int, last_row: int) -> Iterator[MicroBatch]:
        for start in range(first_row, last_row, self.rows_per_step):
            end = min(start + self.rows_per_step, last_row)
            rows = [self.order.row(position) for position in range(start, end)]
            tokens = sum(self.index.supervised[n] for row in rows for n in row)
            per_rank = math.ceil(len(rows) / self.ranks / self.rows_per_pass)
            batches = balance(rows, per_rank * self.ranks, self.index)[rank :: self.ranks]
            for number, batch in enumerate(batches, 1):
                # A rank that a short last step leaves idle must still join the reduction.
                weight = 1 / tokens if batch else 0.0
                yield MicroBatch(batch or rows[0][:1], weight, tokens, end, number == per_rank)
