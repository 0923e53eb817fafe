"""DSpark as the trainer and the bench see it: DFlash, with the losses of its two heads."""

from dataclasses import replace
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from ..dflash.draft import DflashDraft
from ..dflash.weighting import BlockHooks
from ..distillation import DistillationTargets, distil
from .config import DsparkConfig
from .model import DsparkModel
from .options import DsparkOptions


class DsparkDraft(DflashDraft):
    model: DsparkModel
    config_class, model_class, options_class = DsparkConfig, DsparkModel, DsparkOptions
    # Those of Model-Optimizer.
    stored_names: ClassVar[dict[str, str]] = {
        "markov_w": "markov_head.markov_w",
        "confidence_proj.": "confidence_head.proj.",
    }

    def block_loss(self, hidden: Tensor, previous: Tensor, targets: DistillationTargets) -> Tensor:
        """The previous token is the stored one, so all slots train at once.

        The confidence head learns the overlap of the draft's and the target's distribution. It
        changes no proposal, so its loss does not reach the rest of the draft.
        """
        model, hooks = self.model, BlockHooks(self._options, self.length)
        has_confidence = model.confidence_head is not None
        objective = replace(targets.objective, wants_overlap=has_confidence)
        of_previous = model.markov_head.markov_w1(previous)
        correction = (of_previous[None], model.markov_head.markov_w2.weight)
        products = [(hidden[None], model.head), correction]
        loss = distil(products, replace(targets, objective=objective), hooks)
        if model.confidence_head is None:
            return loss
        logits = model.confidence_head(hidden.detach(), of_previous.detach())
        overlaps, weights = (
            torch.cat([logits.new_empty(0), *chunks]) for chunks in (hooks.overlaps, hooks.weights)
        )
        return loss + functional.binary_cross_entropy_with_logits(
            logits, overlaps, weights, reduction="sum"
        )


create, load, reopen = DsparkDraft.create, DsparkDraft.load, DsparkDraft.reopen
