"""A target's own head as a draft. Its export is the whole checkpoint, with that head."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from ....errors import StepError
from ....targets.derived import write_with_head
from ....targets.mtp import HEAD_PREFIX
from ....targets.shards import Shards
from ....targets.target import Target
from ....targets.teacher import TargetHead
from ....targets.weights import TargetWeights
from ..options import MtpOptions
from ..own_head import OwnHeadDraft, refusing_a_misfit
from .config import NativeConfig
from .model import NativeModel, from_stored, has_stacked_experts, to_stored


class NativeDraft(OwnHeadDraft):
    model: NativeModel

    def __init__(
        self, options: MtpOptions, target: TargetWeights, stored: Mapping[str, Tensor], name: object
    ) -> None:
        """Start from the head among the `stored` tensors, if any. `name` is for messages."""
        config = NativeConfig.of(target.shape, options.draft_positions)
        model = NativeModel(config, target.tensors["embedding"], TargetHead(target))
        super().__init__(model, target, options)
        self._stacked = has_stacked_experts(stored)
        with refusing_a_misfit(name):
            if any(key.startswith(HEAD_PREFIX) for key in stored):
                model.load_state_dict(from_stored(stored, config.experts) | {"d2t": model.d2t})

    @classmethod
    def create(cls, options: MtpOptions, target: TargetWeights) -> "NativeDraft":
        return cls(options, target, target.tensors, target.source and target.source.name)

    @classmethod
    def read(cls, options: MtpOptions, target: TargetWeights, folder: Path) -> "NativeDraft":
        checkpoint = Target(str(folder.absolute()))
        stored = Shards(checkpoint).head()
        if not stored:
            raise StepError("unsupported-draft", f"{folder} has no tensors named {HEAD_PREFIX}*")
        if "draft_positions" not in options.model_fields_set:
            trained = checkpoint.stored_config().get("draft_positions", "index")
            options = options.model_copy(update={"draft_positions": trained})
        return cls(options, target, stored, folder)

    def stored(self, weights: dict[str, Tensor], dtype: torch.dtype) -> dict[str, Tensor]:
        own = self.own_weights(weights, dtype)
        return to_stored({name: w for name, w in own.items() if name != "d2t"}, self._stacked)

    def export(self, folder: Path, weights: dict[str, Tensor], dtype: torch.dtype) -> None:
        keys = {"draft_positions": self.model.config.draft_positions}
        write_with_head(folder, self.checkpoint(), self.stored(weights, dtype), keys)
