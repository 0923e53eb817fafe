"""Draft with an assistant one token after another, as a server does."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import islice

import torch
from torch import Tensor
from torch.nn import functional

from ....formats.names import FINAL
from ....speculation import Verified
from ....targets.mtp import Attention
from ...cache import DraftCache
from .model import AssistantModel


class AssistantProposer:
    """Drafts a chain. Its cache has the target's columns, and uses the target's mask."""

    reads_final = True

    def __init__(self, model: AssistantModel) -> None:
        self._model, self.layers = model, tuple(model.read_layers)
        self._caches: dict[str, DraftCache] = defaultdict(DraftCache)

    def outputs(self, verified: Verified) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the output [batch, 1, hidden] at each depth, with its tokens [batch, 1]."""
        model, mask = self._model, verified.mask
        for kind, new in model.context(verified.states, verified.positions).items():
            self._caches[kind].append(*new)
        last = (torch.arange(len(mask), device=mask.device)[:, None], verified.last[:, None])
        tokens, state = verified.following[last], verified.states[FINAL][last]
        # [batch, columns]: the request's tokens from each column to the end.
        distance = mask.flip(1).cumsum(1).flip(1)

        def attend(layer: Attention, queries: Tensor) -> Tensor:
            seen = mask
            if layer.window:
                seen = mask & (distance <= layer.window)
            keys, values = self._caches[layer.kind].columns()
            return functional.scaled_dot_product_attention(
                queries, keys, values, seen[:, None, None], enable_gqa=True
            )

        while True:
            hidden = model.next_hidden(tokens, state, verified.positions[last], attend)
            tokens, state = model.best_tokens(hidden), model.post_projection(hidden)
            yield hidden, tokens

    def propose(self, verified: Verified, count: int) -> list[list[int]]:
        drafted = [tokens for _, tokens in islice(self.outputs(verified), count)]
        proposals: list[list[int]] = torch.cat(drafted, dim=1).tolist()
        return proposals

    def keep(self, requests: Tensor) -> None:
        for cache in self._caches.values():
            cache.keep(requests)
