"""Find the best token among logits."""

import torch
from torch import Tensor

from .weights import packed


def argmax(logits: Tensor) -> Tensor:
    """Over the last axis, as torch's. On a CPU NumPy's is vectorised, and ten times as fast."""
    if logits.is_cpu and logits.dtype == torch.float32:
        return torch.from_numpy(logits.detach().numpy().argmax(-1))
    return logits.argmax(-1)


class PackedHead:
    """A draft's head. It scores every row: a low-rank shortlist misses a fifth of the best."""

    def __init__(self, head: Tensor) -> None:
        self._score = packed(head, exact=False)

    def __call__(self, normed: Tensor) -> Tensor:
        """The head's input [..., hidden] -> the row of the best token [...]."""
        return argmax(self._score(normed))

    def likeliest(self, normed: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """The best rows [..., count], and their chances."""
        logits = self._score(normed)
        chances, rows = logits.softmax(-1).topk(min(count, logits.shape[-1]))
        return rows, chances
