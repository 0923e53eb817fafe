"""Draft with DFlash one block for each sequence, with a KV cache, as a server does."""

import torch
from torch import Tensor
from torch.nn import functional

from ...speculation import Verified
from .model import DflashModel, KeysAndValues


def _joined(first: KeysAndValues, second: KeysAndValues) -> KeysAndValues:
    return torch.cat([first[0], second[0]], dim=-2), torch.cat([first[1], second[1]], dim=-2)


class DflashProposer:
    """Its cache has the target's columns, so the target's mask serves it too."""

    reads_final = False

    def __init__(self, model: DflashModel) -> None:
        self._model = model
        self._cache: list[KeysAndValues] = []
        self.layers = tuple(model.config.layers)

    def hidden(self, verified: Verified, count: int) -> Tensor:
        """[batch, count, hidden]"""
        model = self._model
        positions = model.positions(verified.positions, verified.target_positions)
        new = model.context(verified.states, positions)
        self._cache = list(map(_joined, self._cache, new)) or new
        mask = functional.pad(verified.mask, (0, count + 1), value=True)[:, None, None]

        def attention(layer: int, queries: Tensor, own: KeysAndValues) -> Tensor:
            keys, values = _joined(self._cache[layer], own)
            return functional.scaled_dot_product_attention(
                queries, keys, values, mask, enable_gqa=True
            )

        last = (torch.arange(len(positions), device=positions.device), verified.last)
        return model.blocks(verified.following[last], positions[last] + 1, count, attention)

    def propose(self, verified: Verified, count: int) -> list[list[int]]:
        proposals: list[list[int]] = self._model.best_tokens(self.hidden(verified, count)).tolist()
        return proposals

    def keep(self, rows: Tensor) -> None:
        self._cache = [(keys[rows], values[rows]) for keys, values in self._cache]
