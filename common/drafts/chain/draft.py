"""The loss and the acceptance of a draft that guesses one token after another."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ...samples.batch import Batch, to_device
from ...targets.weights import TargetWeights
from ..distillation import DistillationTargets, distil
from ..distilled_draft import DistilledDraft, in_chunks
from ..network import DraftNetwork
from ..options import DraftOptions
from .unroll import Anchors


class ChainDraft(DistilledDraft):
    """A draft that feeds each guess back in to make the next, and trains by being unrolled."""

    def __init__(
        self,
        model: DraftNetwork,
        target: TargetWeights,
        options: DraftOptions,
        weights: Sequence[float],
    ) -> None:
        """`weights` holds the relative weight of the loss at each depth, and so sets the length."""
        super().__init__(model, target, options)
        self.length = len(weights)
        self._weights = torch.tensor(weights)[:, None] / sum(weights)  # [depths, 1]

    @abstractmethod
    def unrolled(self, batch: Batch, anchors: Anchors) -> Iterator[Tensor]:
        """Run the draft from all anchors, and yield its output [anchors, hidden] at each depth."""

    def distillation_loss(self, hidden: Tensor, targets: DistillationTargets) -> Tensor:
        """The weighted sum of the losses, given the head's inputs [depths, tokens, hidden]."""
        return distil([(hidden, self.model.head)], targets)

    def loss(self, batch: Batch) -> Tensor:
        """Draft from every anchor, and compare each guess with the target's distribution.

        The outputs are regrouped from anchors to the tokens that they predict. So the target's
        distribution for a token is computed once, and serves the guesses at all depths.
        """
        anchors = Anchors.of(batch, self.length)
        tokens, anchor_of, is_guessed = anchors.by_token()
        anchor_of = to_device(anchor_of, self.draft_ids.device)
        by_token = [
            output.index_select(0, anchors_at_depth)
            for output, anchors_at_depth in zip(
                self.unrolled(batch, anchors), anchor_of, strict=True
            )
        ]
        hidden = self.model.normed(torch.stack(by_token))  # [depths, tokens, hidden]
        del by_token
        targets = self.distillation_targets(batch, tokens, is_guessed * self._weights)
        return self.distillation_loss(hidden, targets)

    def accepted(self, batch: Batch, depth: int) -> Tensor:
        anchors = Anchors.of(batch, depth)
        outputs = self.unrolled(batch, anchors)
        drafted = torch.stack([in_chunks(self.model.best_tokens, hidden) for hidden in outputs])
        return self.count_accepted(
            batch, anchors.indices + 1, anchors.predicted, anchors.supervised, drafted
        )
