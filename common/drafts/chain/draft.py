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
from .unroll import Anchors


class ChainDraft(DistilledDraft):
    def __init__(
        self, model: DraftNetwork, target: TargetWeights, ce_share: float, weights: Sequence[float]
    ) -> None:
        """`weights` are those of each step's loss, in proportion."""
        super().__init__(model, target, ce_share)
        self.length, self._weights = len(weights), torch.tensor(weights)[:, None] / sum(weights)

    @abstractmethod
    def unrolled(self, batch: Batch, anchors: Anchors) -> Iterator[Tensor]:
        """Each step's output [anchors, hidden]."""

    def distillation_loss(self, hidden: Tensor, targets: DistillationTargets) -> Tensor:
        """From the head's inputs [steps, tokens, hidden] to the weighted sum of their losses."""
        return distil(hidden, self.model.head, targets)

    def loss(self, batch: Batch) -> Tensor:
        """Draft from every anchor, and compare each guess with the target's distribution.

        The outputs are regrouped from anchors to the tokens that they predict. So the target's
        distribution for a token is computed once, and serves the guesses of all steps.
        """
        anchors = Anchors.of(batch, self.length)
        tokens, anchor_of, is_guessed = anchors.by_token()
        on_device = to_device(anchor_of, self.draft_ids.device)
        steps = zip(self.unrolled(batch, anchors), on_device, strict=True)
        hidden = self.model.normed(torch.stack([h.index_select(0, which) for h, which in steps]))
        return self.distillation_loss(
            hidden, self.distillation_targets(batch, tokens, is_guessed * self._weights)
        )

    def accepted(self, batch: Batch, depth: int) -> Tensor:
        anchors = Anchors.of(batch, depth)
        steps = self.unrolled(batch, anchors)
        drafted = torch.stack([in_chunks(self.model.best_tokens, hidden) for hidden in steps])
        return self.runs_accepted(
            batch, anchors.rows + 1, anchors.predicted, anchors.supervised, drafted
        )
