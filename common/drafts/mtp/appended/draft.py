"""An appended head as a draft. Its export is the whole checkpoint, with that head."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor

from ....errors import StepError
from ....samples.batch import Batch
from ....targets.derived import as_source_stores, write_with_head
from ....targets.mtp import appended_prefix
from ....targets.shards import Shards
from ....targets.target import Target
from ....targets.teacher import TargetHead
from ....targets.weights import TargetWeights
from ...chain.draft import ChainDraft
from ...chain.proposer import ChainProposer
from ...chain.unroll import Anchors, check_alignment, unroll
from ..experts import stacked, unstacked
from ..export_checks import export_checks
from ..options import MtpOptions
from .config import AppendedConfig
from .model import AppendedModel

_EXPERTS, _BIAS = "mlp.experts", "mlp.gate.e_score_correction_bias"


class AppendedDraft(ChainDraft):
    model: AppendedModel
    exports_the_target = True

    def __init__(
        self, options: MtpOptions, target: TargetWeights, stored: Mapping[str, Tensor], name: object
    ) -> None:
        """Start from the head among the `stored` tensors, if any. `name` is for messages."""
        check_alignment()
        config = AppendedConfig.of(target.shape)
        model = AppendedModel(config, target.tensors["embedding"], TargetHead(target))
        super().__init__(model, target, options, options.mtp_step_weights)
        self._source, self._prefix = target.source, appended_prefix(target.shape.layers)
        try:
            if any(key.startswith(self._prefix) for key in stored):
                self._take(stored)
        except (KeyError, RuntimeError) as error:
            message = f"the MTP head of {name} does not fit the target's config: {error!s:.500}"
            raise StepError("unsupported-draft", message) from None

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

    def follow(self, target: TargetWeights) -> None:
        super().follow(target)
        self._source = target.source

    def unrolled(self, batch: Batch, anchors: Anchors) -> Iterator[Tensor]:
        return unroll(self.model, batch, anchors)

    def export_checks(self) -> dict[str, Tensor]:
        bias = self.model.mlp.gate.e_score_correction_bias
        return {"its router's bias": bias} | export_checks(self)

    def proposer(self) -> ChainProposer:
        return ChainProposer(self.model)

    def stored(self, weights: dict[str, Tensor], dtype: torch.dtype) -> dict[str, Tensor]:
        own = unstacked(self.own_weights(weights, dtype), _EXPERTS)
        bias = self.model.mlp.gate.e_score_correction_bias
        own[_BIAS] = bias.to(own.pop("d2t").device, torch.float32)
        return {self._prefix + name: weight for name, weight in own.items()}

    def _checkpoint(self) -> Target:
        if self._source is None:
            raise StepError("missing-input", "a target's own head needs its saved checkpoint")
        return self._source

    def round_as_exported(self) -> None:
        if self._checkpoint().quantisation:
            head = self.stored(self.state_dict(), torch.float32)
            _, rounded = as_source_stores(self._checkpoint(), head)
            self._take(rounded)

    def export(self, folder: Path, weights: dict[str, Tensor], dtype: torch.dtype) -> None:
        head, _ = as_source_stores(self._checkpoint(), self.stored(weights, dtype))
        write_with_head(folder, self._checkpoint(), head, {"num_nextn_predict_layers": 1})
