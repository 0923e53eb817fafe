"""The loss and the acceptance of a draft that guesses one token after another."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ...data.samples import Batch, send
from ...targets.weights import TargetWeights
from ..distillation import Lesson, distil
from ..network import Predictor
from ..taught import TaughtDraft, in_chunks
from .unroll import Anchors


class ChainDraft(TaughtDraft):
    def __init__(
        self, model: Predictor, target: TargetWeights, ce_share: float, weights: Sequence[float]
    ) -> None:
        """`weights` are those of each step's loss, in proportion."""
        super().__init__(model, target, ce_share)
        self.length, self._weights = len(weights), torch.tensor(weights)[:, None] / sum(weights)

    @abstractmethod
    def unrolled(self, batch: Batch, anchors: Anchors) -> Iterator[Tensor]:
        """Each step's output [anchors, hidden]."""

    def learn(self, hidden: Tensor, lesson: Lesson) -> Tensor:
        """hidden [steps, tokens, hidden]"""
        return distil(hidden, self.model.head, lesson)

    def loss(self, batch: Batch) -> Tensor:
        anchors = Anchors.of(batch, self.length)
        tokens, guessers, guessed = anchors.by_token()
        on_device = send(guessers, self.draft_ids.device)
        steps = zip(self.unrolled(batch, anchors), on_device, strict=True)
        hidden = self.model.normed(torch.stack([h.index_select(0, which) for h, which in steps]))
        return self.learn(hidden, self.lesson(batch, tokens, guessed * self._weights))

    def accepted(self, batch: Batch, depth: int) -> Tensor:
        anchors = Anchors.of(batch, depth)
        steps = self.unrolled(batch, anchors)
        drafted = torch.stack([in_chunks(self.model.best_tokens, hidden) for hidden in steps])
        return self.runs_accepted(
            batch, anchors.rows + 1, anchors.predicted, anchors.supervised, drafted
        )
