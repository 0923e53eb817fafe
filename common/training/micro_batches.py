"""Split each optimizer step into micro-batches: the samples of one rank's forward pass."""

import heapq
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ..samples.batch import SampleIndex
from .order import PackedSequence, SequenceOrder

# The cost of a token without loss, relative to one with it. It needs only its key and its value.
_CONTEXT_COST = 0.05


def cost(samples: Sequence[int], index: SampleIndex) -> float:
    """The work of training on these samples, in tokens that carry loss."""
    return sum(index.supervised[n] + _CONTEXT_COST * index.lengths[n] for n in samples)


def balance(sequences: Sequence[PackedSequence], count: int, index: SampleIndex) -> list[list[int]]:
    """Share the samples of these sequences among `count` micro-batches, the costliest first.

    Sequences of equal length differ in their share of answer tokens, and a step lasts as long as
    its slowest rank. Samples attend only to themselves, so moving one changes no gradient.
    """
    plain = [
        [n for sequence in sequences[batch::count] for n in sequence] for batch in range(count)
    ]
    # The greedy rule: each sample, costliest first, goes to the batch with the least load.
    even: list[list[int]] = [[] for _ in range(count)]
    loads = [(0.0, batch) for batch in range(count)]
    costs = [(cost([n], index), n) for sequence in sequences for n in sequence]
    for sample_cost, n in sorted(costs, reverse=True):
        load, batch = loads[0]
        even[batch].append(n)
        heapq.heapreplace(loads, (load + sample_cost, batch))
    best = min(plain, even, key=lambda batches: max(cost(batch, index) for batch in batches))
    return sorted(best, key=lambda batch: -cost(batch, index))


@dataclass(frozen=True)
class MicroBatch:
    """What one rank computes in one forward and backward pass."""

    samples: list[int]
    weight: float
    """One over the supervised tokens of the whole step, or 0 for a rank with nothing to do."""
    step_tokens: int
    """The supervised tokens of the whole step, on all ranks."""
    step_end: int
    """The number of sequences that training has seen after this step."""
    is_last: bool
    """Whether the optimizer steps after it."""


@dataclass(frozen=True)
class StepLayout:
    """The sequences of each optimizer step, and their split among ranks and passes.

    Every rank works out the same, so they never need to confer.
    """

    order: SequenceOrder
    index: SampleIndex
    ranks: int
    sequences_per_pass: int
    passes_per_step: int

    @property
    def sequences_per_step(self) -> int:
        return self.ranks * self.sequences_per_pass * self.passes_per_step

    def micro_batches(
        self, rank: int, first_sequence: int, last_sequence: int
    ) -> Iterator[MicroBatch]:
        for start in range(first_sequence, last_sequence, self.sequences_per_step):
            end = min(start + self.sequences_per_step, last_sequence)
            sequences = [self.order.sequence(number) for number in range(start, end)]
            tokens = sum(self.index.supervised[n] for sequence in sequences for n in sequence)
            per_rank = math.ceil(len(sequences) / self.ranks / self.sequences_per_pass)
            batches = balance(sequences, per_rank * self.ranks, self.index)[rank :: self.ranks]
            for number, batch in enumerate(batches, 1):
                is_last = number == per_rank
                if batch:
                    yield MicroBatch(batch, 1 / tokens, tokens, end, is_last)
                else:
                    # A rank that a short last step leaves idle must still join the reduction.
                    yield MicroBatch(sequences[0][:1], 0.0, tokens, end, is_last)
