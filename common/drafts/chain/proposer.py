"""Draft one token after another, with a KV cache, as a server does."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from ...speculation import Verified
from ..cache import DraftCache
from .network import ChainNetwork


class ChainProposer:
    """Its cache has the target's columns, so the target's mask serves it too."""

    def __init__(self, model: ChainNetwork) -> None:
        self._model, self._cache = model, DraftCache()
        self.layers, self.reads_final = tuple(model.read_layers), model.reads_final

    def propose(self, verified: Verified, count: int) -> list[list[int]]:
        steps = self._steps(verified)
        proposals: list[list[int]] = torch.cat([next(steps) for _ in range(count)], dim=1).tolist()
        return proposals

    def _steps(self, verified: Verified) -> Iterator[Tensor]:
        """Each step's tokens [batch, 1]."""
        model = self._model
        hidden = model.fuse(verified.states)
        inputs = model.attention_input(verified.following, hidden)
        positions = model.positions(verified.positions, verified.target_positions)
        keys, values = self._cache.append(*model.keys_and_values(inputs, positions))
        last = (torch.arange(len(hidden), device=hidden.device)[:, None], verified.last[:, None])
        hidden, inputs, positions = hidden[last], inputs[last], positions[last]
        mask = verified.mask
        while True:
            attended = functional.scaled_dot_product_attention(
                model.queries(inputs, positions), keys, values, mask[:, None, None], enable_gqa=True
            )
            hidden = model.finish(hidden, inputs, attended)
            tokens = model.best_tokens(hidden)
            yield tokens
            inputs, positions = model.attention_input(tokens, hidden), positions + 1
            keys, values = self._cache.append_drafted(*model.keys_and_values(inputs, positions))
            mask = functional.pad(mask, (0, 1), value=True)

    def keep(self, rows: Tensor) -> None:
        self._cache.keep(rows)
