"""Batches of rows that need little padding."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

_PADDING_SHARE = 0.1
# Another forward pass costs about as much as this many tokens.
_FREE_PADDING = 64


def padded(rows: Sequence[list[int]], device: torch.device, left: bool) -> tuple[Tensor, Tensor]:
    """Tokens [batch, longest], and a mask of those that are real."""
    width = max(map(len, rows))
    filled = [[-1] * (width - len(r)) + r if left else r + [-1] * (width - len(r)) for r in rows]
    tokens = torch.tensor(filled, device=device)
    return tokens.clamp(min=0), tokens >= 0


def longest_first(rows: Sequence[list[int]]) -> list[int]:
    """Neighbours need little padding, and a batch too large for memory fails at once."""
    return sorted(range(len(rows)), key=lambda number: -len(rows[number]))


def alike(rows: Sequence[list[int]], most_tokens: int) -> Iterator[list[int]]:
    """The numbers of the rows, in batches of at most `most_tokens` with their padding."""
    batch: list[int] = []
    real = 0
    for number in longest_first(rows):
        size = 0
        if batch:
            size = (len(batch) + 1) * len(rows[batch[0]])
        padding = size - real - len(rows[number])
        if size > most_tokens or padding > max(size * _PADDING_SHARE, _FREE_PADDING):
            yield batch
            batch, real = [], 0
        batch.append(number)
        real += len(rows[number])
    if batch:
        yield batch
