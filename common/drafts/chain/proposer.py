"""Draft one token after another, with a KV cache, as a server does."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from ...speculation import Verified
from .network import ChainNetwork


class ChainProposer:
    """Its cache has the target's columns, so the target's mask serves it too.

    Keys of drafted tokens are never cached: accepted tokens come back with the target's states.
    """

    def __init__(self, model: ChainNetwork) -> None:
        self._model = model
        self._cache: tuple[Tensor, ...] = ()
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
        self._cache = _extended(self._cache, model.keys_and_values(inputs, positions))
        last = (torch.arange(len(hidden), device=hidden.device)[:, None], verified.last[:, None])
        hidden, inputs, positions = hidden[last], inputs[last], positions[last]
        (keys, values), mask = self._cache, verified.mask
        while True:
            attended = functional.scaled_dot_product_attention(
                model.queries(inputs, positions), keys, values, mask[:, None, None], enable_gqa=True
            )
            hidden = model.finish(hidden, inputs, attended)
            tokens = model.best_tokens(hidden)
            yield tokens
            inputs, positions = model.attention_input(tokens, hidden), positions + 1
            keys, values = _extended((keys, values), model.keys_and_values(inputs, positions))
            mask = functional.pad(mask, (0, 1), value=True)

    def keep(self, rows: Tensor) -> None:
        self._cache = tuple(tensor[rows] for tensor in self._cache)


def _extended(cache: tuple[Tensor, ...], new: tuple[Tensor, Tensor]) -> tuple[Tensor, ...]:
    if not cache:
        return new
    return tuple(torch.cat(pair, dim=-2) for pair in zip(cache, new, strict=True))
