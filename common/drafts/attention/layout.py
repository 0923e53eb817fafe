"""Which queries see which keys, and what a kernel must compute from that."""

import itertools
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import torch
from torch import Tensor

from ...samples.batch import to_device


@dataclass(frozen=True)
class Layout:
    """Samples lie end to end. A query stands at a row, and sees its sample's keys up to there."""

    lengths: list[int]
    rows: Tensor
    """[queries], ascending, on the host."""
    device: torch.device
    window: int | None = None
    """It then sees only so many, its own row included."""

    @cached_property
    def starts(self) -> list[int]:
        """The first row of each sample, and the end of the last."""
        return [0, *itertools.accumulate(self.lengths)]

    @cached_property
    def device_rows(self) -> Tensor:
        return to_device(self.rows, self.device)

    @cached_property
    def device_starts(self) -> Tensor:
        return to_device(torch.tensor(self.starts, dtype=torch.int32), self.device)


class Kernel(Protocol):
    """Queries and outputs are [KV heads, queries, group, size], and keys and values
    [KV heads, tokens, size]. The log-sum-exp of the scores is fp32 [KV heads, queries, group]."""

    def forward(
        self, queries: Tensor, keys: Tensor, values: Tensor, layout: Layout
    ) -> tuple[Tensor, Tensor]:
        """The output, and the log-sum-exp."""

    def backward(
        self,
        gradient: Tensor,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        output: Tensor,
        log_sum: Tensor,
        layout: Layout,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """For queries, keys and values. `output` and `log_sum` may count further keys."""
