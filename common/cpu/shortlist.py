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

    def _scored(self, normed: Tensor) -> tuple[Tensor, Tensor]:
        """The head's input [..., hidden] -> the shortlist's rows and their logits."""
        rough = self._score(self._reduce(normed))
        rows = rough.topk(_CANDIDATES, sorted=False).indices
        return rows, (torch.embedding(self._head, rows) @ normed.unsqueeze(-1)).squeeze(-1)

    def __call__(self, normed: Tensor) -> Tensor:
        """The row of the best token [...]."""
        rows, logits = self._scored(normed)
        return rows.gather(-1, argmax(logits).unsqueeze(-1)).squeeze(-1)

    def likeliest(self, normed: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """The best rows [..., count], and their chances within the shortlist."""
        rows, logits = self._scored(normed)
        chances, places = logits.softmax(-1).topk(count)
        return rows.gather(-1, places), chances


class WholeHead:
    """The same, by reading every row."""

    def __init__(self, head: Tensor) -> None:
        self._score = packed(head, exact=False)

    def __call__(self, normed: Tensor) -> Tensor:
        return argmax(self._score(normed))

    def likeliest(self, normed: Tensor, count: int) -> tuple[Tensor, Tensor]:
        logits = self._score(normed)
        chances, rows = logits.softmax(-1).topk(min(count, logits.shape[-1]))
        return rows, chances


def token_search(head: Tensor) -> Shortlist | WholeHead:
    return Shortlist(head) if head.numel() >= LEAST_WEIGHTS else WholeHead(head)
