"""A draft tree: a chain of the draft's best tokens, with runners-up as leaves beside them.

A few more tokens cost a verification little. The draft's second choice for the next token is often
likelier than its first choice for the third, so the same few are better spent on a tree.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ...speculation import Candidates

# Of its parent's chance, what a drafted token seldom exceeds. A further step of the draft is taken
# only if such a token would make it into the tree.
_CHILD_SHARE = 0.4


@dataclass
class Proposal:
    """It is verified as the columns: the last accepted token, `chain`, and `leaves`."""

    chain: list[int] = field(default_factory=list)
    leaves: list[tuple[int, int]] = field(default_factory=list)
    """Each with its depth, from 1. It stands in for the chain's token of that depth."""

    @property
    def tokens(self) -> list[int]:
        return self.chain + [token for _, token in self.leaves]

    def depths(self, width: int) -> list[int]:
        """Of each column, and 0 for padding."""
        depths = [*range(len(self.chain) + 1), *(depth for depth, _ in self.leaves)]
        return depths + [0] * (width - len(depths))

    def up_to(self, depth: int) -> "Proposal":
        return Proposal(self.chain[:depth], [leaf for leaf in self.leaves if leaf[0] <= depth])

    def accepted_leaf(self, picked: Sequence[int]) -> tuple[int, int] | None:
        """The depth and the column of the leaf at which the target leaves the chain, if any."""
        for depth, token in enumerate(self.chain, 1):
            wanted = (depth, picked[depth - 1])
            if wanted in self.leaves:
                return depth, 1 + len(self.chain) + self.leaves.index(wanted)
            if picked[depth - 1] != token:
                break
        return None


def visible_columns(depths: Tensor) -> Tensor:
    """depths [batch, new] -> [batch, new, new]: each column sees itself and the chain above it."""
    columns = torch.arange(depths.shape[1], device=depths.device)
    return (columns < depths[..., None]) | (columns == columns[:, None])


def grow(steps: Iterator[Candidates], rows: int, depth: int, size: int) -> list[Proposal]:
    """For each row, the `size` candidates with the highest chance that the target gets to them."""
    nodes: list[list[tuple[float, int, int, int]]] = [[] for _ in range(rows)]
    reach = [1.0] * rows
    for level in range(1, depth + 1):
        tokens, probabilities = (each.tolist() for each in next(steps))
        for row in range(rows):
            for rank, token in enumerate(tokens[row]):
                nodes[row].append((-reach[row] * probabilities[row][rank], level, rank, token))
            # In a tie, a parent comes before its child, and the chain before a leaf.
            nodes[row] = sorted(nodes[row])[:size]
            reach[row] *= probabilities[row][0]
        is_full = len(nodes[0]) == size
        if is_full and all(_CHILD_SHARE * reach[n] <= -nodes[n][-1][0] for n in range(rows)):
            break
    return [
        Proposal(
            chain=[token for _, _, rank, token in row if rank == 0],
            leaves=[(level, token) for _, level, rank, token in row if rank],
        )
        for row in nodes
    ]
