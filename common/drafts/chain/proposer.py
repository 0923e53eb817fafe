"""Draft one token after another, with a KV cache, as a server does."""

from collections.abc import Generator, Iterator

import torch
from torch import Tensor
from torch.nn import functional

from ...speculation import Candidates, Verified
from ..cache import DraftCache
from .network import ChainNetwork


class ChainProposer:
    """Its cache has the target's columns, so the target's mask serves it too."""

    def __init__(self, model: ChainNetwork) -> None:
        self._model, self._cache = model, DraftCache()
        self.layers, self.reads_final = tuple(model.read_layers), model.reads_final

    def propose(self, verified: Verified, count: int) -> list[list[int]]:
        steps = self._steps(verified)
        drafted = [self._model.best_tokens(next(steps))]
        while len(drafted) < count:
            drafted.append(self._model.best_tokens(steps.send(drafted[-1])))
        proposals: list[list[int]] = torch.cat(drafted, dim=1).tolist()
        return proposals

    def candidates(self, verified: Verified, count: int) -> Iterator[Candidates]:
        model, steps = self._model, self._steps(verified)
        hidden = next(steps)
        while True:
            logits = model.logits(hidden[:, 0]).float()
            chances, rows = logits.softmax(-1).topk(min(count, logits.shape[-1]))
            tokens = rows + model.d2t[rows]
            yield tokens, chances
            hidden = steps.send(tokens[:, :1])

    def _steps(self, verified: Verified) -> Generator[Tensor, Tensor, None]:
        """Gives each step's hidden state, and is sent the token [batch, 1] that follows from it."""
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
            tokens = yield hidden
            inputs, positions = model.attention_input(tokens, hidden), positions + 1
            keys, values = self._cache.append_drafted(*model.keys_and_values(inputs, positions))
            mask = functional.pad(mask, (0, 1), value=True)

    def keep(self, rows: Tensor) -> None:
        self._cache.keep(rows)
