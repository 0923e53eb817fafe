"""Draft with DFlash one block for each sequence, with a KV cache, as a server does."""

import torch
from torch import Tensor
from torch.nn import functional

from ...speculation import Verified
from ..cache import DraftCache
from .model import DflashModel, KeysAndValues


class DflashProposer:
    """Drafts a block at once. Its cache has the target's columns, and uses the target's mask."""

    reads_final = False

    def __init__(self, model: DflashModel) -> None:
        self._model = model
        self._caches = [DraftCache() for _ in model.layers]
        self.layers = tuple(model.config.layers)

    def hidden(self, verified: Verified, count: int) -> Tensor:
        """Run one block of `count` masks for each request, and give [batch, count, hidden]."""
        model = self._model
        positions = model.positions(verified.positions, verified.target_positions)
        new = model.context(verified.states, positions)
        for cache, columns in zip(self._caches, new, strict=True):
            cache.append(*columns)
        mask = functional.pad(verified.mask, (0, count + 1), value=True)[:, None, None]

        def attention(layer: int, queries: Tensor, own: KeysAndValues) -> Tensor:
            keys, values = self._caches[layer].append_drafted(*own)
            return functional.scaled_dot_product_attention(
                queries, keys, values, mask, enable_gqa=True
            )

        last = (torch.arange(len(positions), device=positions.device), verified.last)
        return model.blocks(verified.following[last], positions[last] + 1, count, attention)

    def propose(self, verified: Verified, count: int) -> list[list[int]]:
        proposals: list[list[int]] = self._model.best_tokens(self.hidden(verified, count)).tolist()
        return proposals

    def keep(self, requests: Tensor) -> None:
        for cache in self._caches:
            cache.keep(requests)
