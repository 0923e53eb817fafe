"""Where engines and drafts meet: what a proposer is told, and what it answers."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

Candidates = tuple[Tensor, Tensor]
"""Tokens and the probabilities that a draft gives them, each [batch, count], best first."""


@dataclass(frozen=True)
class Verified:
    """What the target has just computed, for a batch of sequences.

    Its cache is a grid of columns. Padding and rejected tokens hold a column too, and are
    masked out. `new` counts the columns that are added here.
    """

    states: dict[str, Tensor]
    """Each [batch, new, hidden]."""
    following: Tensor
    """[batch, new]: the token that follows each new column."""
    positions: Tensor
    """[batch, new]"""
    mask: Tensor
    """[batch, all columns]: true where a column holds a token of the sequence."""
    last: Tensor
    """[batch]: the last new column that holds one."""
    tokens: list[list[int]]
    """Each sequence so far, with its prompt."""
    target_positions: Tensor | None = None
    """[batch, new, 3]: an M-RoPE target's positions, where media make them differ from those."""


class Proposer(Protocol):
    """Guesses the next tokens of one batch of sequences. It may keep a cache of its own."""

    layers: tuple[int, ...]
    """The target layers whose inputs it reads."""
    reads_final: bool
    """Whether it also reads the state after the final norm."""

    def propose(self, verified: Verified, count: int) -> list[list[int]]:
        """Up to `count` tokens for each sequence."""

    def keep(self, requests: Tensor) -> None:
        """Forget all requests of the batch but those with these indices."""


class BranchingProposer(Proposer, Protocol):
    """A proposer that can also fill a draft tree."""

    def candidates(self, verified: Verified, count: int) -> Iterator[Candidates]:
        """Yield the `count` best tokens at each depth, given the best ones before it."""
