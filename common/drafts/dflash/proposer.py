"""Draft with DFlash one block for each sequence, with a KV cache, as a server does."""

import torch
from torch import Tensor
from torch.nn import functional

from ...speculation import Verified
from ..cache import DraftCache, within
from .model import DflashModel, KeysAndValues


def _at_last(columns: Tensor, verified: Verified) -> Tensor:
    """[batch, new] -> [batch], at each request's last verified token."""
    return columns[torch.arange(len(columns), device=columns.device), verified.last]


class DflashProposer:
    """Drafts a block at once. Its cache has the target's columns, and uses the target's mask."""

    reads_final = False

    def __init__(self, model: DflashModel) -> None:
        self._model = model
        self._caches = [DraftCache() for _ in model.layers]
        self.layers = tuple(model.config.layers)

    def hidden(self, verified: Verified, count: int) -> Tensor:
        """Run a block of `count` guesses for each request, and give [batch, count, hidden]."""
        model = self._model
        positions = model.positions(verified.positions, verified.target_positions)
        new = model.context(verified.states, positions)
        for cache, columns in zip(self._caches, new, strict=True):
            cache.append(*columns)

        def attention(layer: int, queries: Tensor, own: KeysAndValues) -> Tensor:
            keys, values = self._caches[layer].append_drafted(*own)
            visible = self._visible(layer, verified.mask, queries.shape[2])
            return functional.scaled_dot_product_attention(
                queries, keys, values, visible[:, None], enable_gqa=True
            )

        anchors = _at_last(verified.following, verified)
        return model.blocks(anchors, _at_last(positions, verified) + 1, count, attention)

    def _visible(self, layer: int, mask: Tensor, slots: int) -> Tensor:
        """What the slots see of the context `mask` and of their block, [batch, slots, columns]."""
        config, window = self._model.config, self._model.config.window_of(layer)
        if not (window or config.is_causal(layer)):
            return functional.pad(mask, (0, slots), value=True)[:, None]
        numbers = torch.arange(slots, device=mask.device)
        context = within(window, mask[:, None], later=numbers[:, None] + 1).expand(-1, slots, -1)
        block = mask.new_ones(len(mask), slots, slots)
        if config.is_causal(layer):
            block = block.tril()
        return torch.cat([context, block], dim=-1)

    def propose(self, verified: Verified, count: int) -> list[list[int]]:
        anchors = _at_last(verified.following, verified)
        proposals: list[list[int]] = self._model.walk(
            self.hidden(verified, count), anchors
        ).tolist()
        return proposals

    def keep(self, requests: Tensor) -> None:
        for cache in self._caches:
            cache.keep(requests)
