"""A draft's best token, found without reading all of its head.

The head is most of a draft's weights. A copy of a quarter of its rank scores every token roughly,
and only the best few are then scored exactly. A miss costs an accepted token, and never changes the
output, which the target decides.
"""

import torch
from torch import Tensor

from .search import argmax
from .weights import packed

LEAST_WEIGHTS = 2**22
"""A smaller head is read whole: the second pass would cost what the first one saves."""
_RANK_SHARE = 4
_CANDIDATES = 64
_FITTED_ROWS = 32_768


class Shortlist:
    def __init__(self, head: Tensor) -> None:
        """head [vocabulary, hidden], in fp32."""
        self._head = head = head.detach()
        # A row that is added to every token's changes no ranking.
        centred = head - head.mean(0)
        sample = centred[:: len(head) // _FITTED_ROWS + 1]
        _, directions = torch.linalg.eigh(sample.T @ sample)
        strongest = directions[:, -max(head.shape[1] // _RANK_SHARE, 1) :]
        self._reduce = packed(strongest.T, exact=False)
        self._score = packed(centred @ strongest, exact=False)

    def __call__(self, normed: Tensor) -> Tensor:
        """The head's input [..., hidden] -> the row of the best token [...]."""
        rough = self._score(self._reduce(normed))
        candidates = rough.topk(_CANDIDATES, sorted=False).indices
        logits = torch.embedding(self._head, candidates) @ normed.unsqueeze(-1)
        return candidates.gather(-1, argmax(logits.squeeze(-1)).unsqueeze(-1)).squeeze(-1)


class WholeHead:
    """The same, by reading every row."""

    def __init__(self, head: Tensor) -> None:
        self._score = packed(head, exact=False)

    def __call__(self, normed: Tensor) -> Tensor:
        return argmax(self._score(normed))


def token_search(head: Tensor) -> Shortlist | WholeHead:
    return Shortlist(head) if head.numel() >= LEAST_WEIGHTS else WholeHead(head)
