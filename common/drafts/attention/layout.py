"""Which queries see which keys, and what a kernel must compute from that."""

import itertools
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol

import torch
from torch import Tensor

from ...samples.batch import to_device


@dataclass(frozen=True)
class Layout:
    """The attention pattern of a batch, whose samples lie end to end.

    Each query stands at one token, and sees the keys of its own sample up to that token.
    """

    lengths: list[int]
    """The tokens of each sample."""
    query_indices: Tensor
    """[queries]: the token index of each query, ascending, on the host."""
    device: torch.device
    window: int | None = None
    """With a sliding window, a query sees only so many keys, including that of its own token."""

    def ahead(self, positions: int) -> "Layout":
        """The layout for queries that stand so many positions later, and see no further keys.

        Their window has moved on, so it holds fewer keys of the context.
        """
        if self.window is None:
            return self
        return replace(self, window=self.window - positions)

    @cached_property
    def starts(self) -> list[int]:
        """The index of each sample's first token, followed by the number of all tokens."""
        return [0, *itertools.accumulate(self.lengths)]

    @cached_property
    def device_query_indices(self) -> Tensor:
        return to_device(self.query_indices, self.device)

    @cached_property
    def device_starts(self) -> Tensor:
        return to_device(torch.tensor(self.starts, dtype=torch.int32), self.device)


class Kernel(Protocol):
    """An implementation of causal attention over a `Layout`, with its backward pass.

    `group` counts the query heads that share one KV head, and `size` is the head size.

        queries, output, gradient    [KV heads, queries, group, size]
        keys, values                 [KV heads, tokens, size]
        log_sum                      [KV heads, queries, group], the scores' log-sum-exp in fp32
    """

    def forward(
        self, queries: Tensor, keys: Tensor, values: Tensor, layout: Layout
    ) -> tuple[Tensor, Tensor]:
        """Give the output, and the log-sum-exp of the scores."""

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
        """Give the gradients of the queries, keys and values, from that of the output.

        `output` and `log_sum` may include further keys, which `merged.py` has added.
        """
