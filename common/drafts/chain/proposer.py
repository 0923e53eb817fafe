"""Draft one token after another, with a KV cache, as a server does."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from ...cpu.weights import likeliest
from ...speculation import Candidates, Verified
from ..cache import DraftCache, within
from .network import ChainNetwork


class AutoregressiveProposer(ABC):
    """Drafts a chain, or the candidates for a tree, from a network that gives one token at a time.

    Its cache has the target's columns, so the target's mask serves it too.
    """

    def __init__(self, layers: Sequence[int], reads_final: bool) -> None:
        self.layers, self.reads_final, self._cache = tuple(layers), reads_final, DraftCache()

    @abstractmethod
    def _outputs(self, verified: Verified) -> Generator[Tensor, Tensor, None]:
        """Yield the output [batch, 1, hidden] at each depth, and be sent its token [batch, 1]."""

    @abstractmethod
    def _best_tokens(self, output: Tensor) -> Tensor:
        """output [batch, 1, hidden] -> target ids [batch, 1]."""

    @abstractmethod
    def _likeliest(self, output: Tensor, count: int) -> Candidates:
        """output [batch, hidden] -> the best `count` target ids, and their probabilities."""

    def propose(self, verified: Verified, count: int) -> list[list[int]]:
        outputs = self._outputs(verified)
        drafted = [self._best_tokens(next(outputs))]
        while len(drafted) < count:
            drafted.append(self._best_tokens(outputs.send(drafted[-1])))
        proposals: list[list[int]] = torch.cat(drafted, dim=1).tolist()
        return proposals

    def candidates(self, verified: Verified, count: int) -> Iterator[Candidates]:
        outputs = self._outputs(verified)
        output = next(outputs)
        while True:
            tokens, probabilities = self._likeliest(output[:, 0], count)
            yield tokens, probabilities
            output = outputs.send(tokens[:, :1])

    def keep(self, requests: Tensor) -> None:
        self._cache.keep(requests)


class ChainProposer(AutoregressiveProposer):
    """Drafts with the very modules that train, on any device."""

    def __init__(self, model: ChainNetwork) -> None:
        super().__init__(model.read_layers, model.reads_final)
        self._model = model

    def _best_tokens(self, output: Tensor) -> Tensor:
        return self._model.best_tokens(output)

    def _likeliest(self, output: Tensor, count: int) -> Candidates:
        probabilities, draft_ids = likeliest(self._model.logits(output).float(), count)
        return draft_ids + self._model.d2t[draft_ids], probabilities

    def _outputs(self, verified: Verified) -> Generator[Tensor, Tensor, None]:
        model = self._model
        hidden = model.fuse(verified.states)
        inputs = model.context_input(verified.following, hidden, verified.positions)
        positions = model.positions(verified.positions, verified.target_positions)
        keys, values = self._cache.append(*model.keys_and_values(inputs, positions))
        # Drafting goes on only from each request's last verified token.
        last = (torch.arange(len(hidden), device=hidden.device)[:, None], verified.last[:, None])
        hidden, inputs, positions = hidden[last], inputs[last], positions[last]
        mask = verified.mask
        while True:
            visible = within(model.config.sliding_window, mask)[:, None, None]
            attended = functional.scaled_dot_product_attention(
                model.queries(inputs, positions), keys, values, visible, enable_gqa=True
            )
            hidden = model.finish(hidden, inputs, attended)
            tokens = yield hidden
            inputs, positions = model.attention_input(tokens, hidden), positions + 1
            keys, values = self._cache.append_drafted(*model.keys_and_values(inputs, positions))
            mask = functional.pad(mask, (0, 1), value=True)
