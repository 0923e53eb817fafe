"""An appended head as a draft. Its export is the whole checkpoint, with that head."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from ....errors import StepError
from ....targets.derived import as_source_stores, write_with_head
from ....targets.mtp import appended_prefix
from ....targets.shards import Shards
from ....targets.target import Target
from ....targets.teacher import TargetHead
from ....targets.weights import TargetWeights
from ..experts import stacked, unstacked
from ..options import MtpOptions
from ..own_head import OwnHeadDraft, refusing_a_misfit
from .config import AppendedConfig
from .model import AppendedModel

_EXPERTS, _BIAS = "mlp.experts", "mlp.gate.e_score_correction_bias"


class AppendedDraft(OwnHeadDraft):
    model: AppendedModel

    def __init__(
        self, options: MtpOptions, target: TargetWeights, stored: Mapping[str, Tensor], name: object
    ) -> None:
        """Start from the head among the `stored` tensors, if any. `name` is for messages."""
        config = AppendedConfig.of(target.shape)
        model = AppendedModel(config, target.tensors["embedding"], TargetHead(target))
        super().__init__(model, target, options)
        self._prefix = appended_prefix(target.shape.layers)
        with refusing_a_misfit(name):
            if any(key.startswith(self._prefix) for key in stored):
                self._take(stored)

    def _take(self, stored: Mapping[str, Tensor]) -> None:
        model, prefix = self.model, self._prefix
        own = {k.removeprefix(prefix): w for k, w in stored.items() if k.startswith(prefix)}
        model.mlp.gate.e_score_correction_bias.copy_(own.pop(_BIAS))
        own = stacked(own, _EXPERTS, model.config.routing.experts)
        model.load_state_dict(own | {"d2t": model.d2t})

    @classmethod
    def create(cls, options: MtpOptions, target: TargetWeights) -> "AppendedDraft":
        return cls(options, target, target.tensors, target.source and target.source.name)

    @classmethod
    def read(cls, options: MtpOptions, target: TargetWeights, folder: Path) -> "AppendedDraft":
        stored = Shards(Target(str(folder.absolute()))).head()
        prefix = appended_prefix(target.shape.layers)
        if not any(name.startswith(prefix) for name in stored):
            raise StepError("unsupported-draft", f"{folder} has no tensors named {prefix}*")
        return cls(options, target, stored, folder)

    def export_checks(self) -> dict[str, Tensor]:
        bias = self.model.mlp.gate.e_score_correction_bias
        return {"its router's bias": bias} | super().export_checks()

    def stored(self, weights: dict[str, Tensor], dtype: torch.dtype) -> dict[str, Tensor]:
        own = unstacked(self.own_weights(weights, dtype), _EXPERTS)
        bias = self.model.mlp.gate.e_score_correction_bias
        own[_BIAS] = bias.to(own.pop("d2t").device, torch.float32)
        return {self._prefix + name: weight for name, weight in own.items()}

    def round_as_exported(self) -> None:
        if self.checkpoint().quantisation:
            head = self.stored(self.state_dict(), torch.float32)
            _, rounded = as_source_stores(self.checkpoint(), head)
            self._take(rounded)

    def export(self, folder: Path, weights: dict[str, Tensor], dtype: torch.dtype) -> None:
        head, _ = as_source_stores(self.checkpoint(), self.stored(weights, dtype))
        write_with_head(folder, self.checkpoint(), head, {"num_nextn_predict_layers": 1})
