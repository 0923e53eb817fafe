"""The shape of a DFlash draft, and of the backbone that its successors share."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, ClassVar, Self

from ...errors import StepError
from ...formats.names import as_output_ids
from ...targets.config import TargetShape
from ..config import DraftConfig, sizes_for
from ..layouts import (
    DECODER,
    FULL,
    SLIDING,
    algorithm_in,
    config_of,
    drafts_from_anchor,
    layer_types_of,
    section,
    without_nulls,
)
from .options import DflashOptions

LAYERS = "aux_hidden_state_layer_ids"
_MASK_EMBEDDING = "mask_embedding.pt"
# The keys of the speculators form that say nothing about the network.
_ABOUT_SPECULATORS = (
    DECODER,
    "speculators_config",
    "speculators_model_type",
    "speculators_version",
)


def _out_of_speculators(stored: dict[str, Any]) -> dict[str, Any]:
    outer = {k: value for k, value in without_nulls(stored).items() if k not in _ABOUT_SPECULATORS}
    keys = section(stored, DECODER) | outer
    is_non_causal = keys.pop("sliding_window_non_causal", True)
    # vLLM applies this key to every layer, and not at all to DSpark.
    if algorithm_in(stored) != "dspark":
        keys["causal"] = not is_non_causal
    return keys


def _attention_keys(keys: dict[str, Any]) -> dict[str, Any]:
    """The windows and masks, as vLLM derives them. The keys that they come from leave `keys`."""
    types = layer_types_of(keys)
    causal = keys.pop("is_causal", keys.get("causal"))
    if causal is None and (SLIDING not in types or FULL not in types):
        causal = SLIDING in types
    if keys.pop("use_swa", False) and SLIDING not in types:
        types = [SLIDING] * len(types)
    full_layers = []
    if SLIDING in types:
        full_layers = [number for number, kind in enumerate(types) if kind == FULL]
    return {
        "layer_types": types,
        "full_layers": full_layers,
        "sliding_window": keys.pop("swa_window_size", keys.get("sliding_window")),
        "causal": causal,
    }


def flattened(stored: dict[str, Any]) -> dict[str, Any]:
    """A config of any layout as one flat mapping, with layers counted by their inputs."""
    keys = without_nulls(stored)
    if DECODER in stored:
        keys = _out_of_speculators(stored)
    keys |= section(keys, "dflash_config")
    inputs, outputs = keys.pop(f"eagle_{LAYERS}", None), keys.pop("target_layer_ids", None)
    if inputs:
        keys[LAYERS] = inputs
    elif isinstance(outputs, list) and all(isinstance(layer, int) for layer in outputs):
        keys[LAYERS] = [layer + 1 for layer in outputs]
    for name in ("projector_type", "shift_label"):
        keys.pop(name, None)
    attention = _attention_keys(keys)
    return keys | attention | {"sample_from_anchor": drafts_from_anchor(stored)}


@dataclass(frozen=True, kw_only=True)
class DflashConfig(DraftConfig):
    algorithm: ClassVar[str] = "dflash"
    architecture: ClassVar[str] = "DFlashDraftModel"
    fixed: ClassVar[dict[str, object]] = {
        "model_type": "qwen3",
        "attention_mode": "gqa",
        "attention_sink_bias": False,
        "add_swa_attention_sink_bias": False,
        "attention_value_scale": 1,
        "sample_from_anchor": False,
    }
    """Keys that a trainer can vary and we cannot, each with the value that we support."""

    num_hidden_layers: int
    block_size: int
    mask_token_id: int
    aux_hidden_state_layer_ids: list[int]
    full_layers: list[int] = field(default_factory=list)
    """The layers to which the sliding window does not apply."""
    causal: bool | None = False
    """Whether a slot sees no later slot of its block. None means: in the sliding layers only."""
    sample_from_anchor: bool = False
    """Whether each slot predicts the token after its own position, so that the anchor drafts."""

    @property
    def layers(self) -> list[int]:
        return sorted(set(self.aux_hidden_state_layer_ids))

    @property
    def idle_slots(self) -> int:
        """The slots of a block that draft no token: the anchor's, or none."""
        if self.sample_from_anchor:
            return 0
        return 1

    def window_of(self, layer: int) -> int | None:
        if layer in self.full_layers:
            return None
        return self.sliding_window

    def is_causal(self, layer: int) -> bool:
        if self.causal is None:
            return self.window_of(layer) is not None
        return self.causal

    def refusals(self) -> list[str]:
        found = super().refusals()
        if not self.layers:
            found.append("it names no layer of the target")
        if self.block_size <= self.idle_slots:
            found.append(f"block_size is {self.block_size}")
        if not 0 <= self.mask_token_id < self.vocab_size:
            found.append(f"mask_token_id is {self.mask_token_id}, outside the vocabulary")
        if self.sliding_window and self.sliding_window <= self.block_size:
            found.append(f"sliding_window is no larger than a block of {self.block_size}")
        return found

    @classmethod
    def own_fields(cls, options: Any) -> dict[str, Any]:
        """The values of a successor's own fields, for a new draft with its options."""
        return {}

    def own_keys(self) -> dict[str, Any]:
        """Those fields, as an export states them."""
        shared = {each.name for each in fields(DflashConfig)}
        return self.keys_named(*(each.name for each in fields(self) if each.name not in shared))

    @classmethod
    def for_target(
        cls, target: TargetShape, layers: Sequence[int], options: DflashOptions, mask_token: int
    ) -> Self:
        geometry = options.dflash_architecture_config
        return cls(
            **sizes_for(target, geometry, options.draft_positions),
            draft_vocab_size=min(options.draft_vocab_size or target.vocab_size, target.vocab_size),
            num_hidden_layers=geometry.num_hidden_layers,
            block_size=options.dflash_block_size,
            mask_token_id=mask_token,
            aux_hidden_state_layer_ids=sorted(layers),
            **cls.own_fields(options),
        )

    @classmethod
    def around(cls, backbone: "DflashConfig", options: DflashOptions) -> Self:
        """The config of a successor that starts from a trained DFlash draft."""
        shared = backbone.keys_named(*(each.name for each in fields(DflashConfig)))
        return cls(**cls.own_fields(options) | shared)

    def _decoder(self, dtype: str) -> dict[str, Any]:
        types = [FULL] * self.num_hidden_layers
        for layer in filter(self.window_of, range(self.num_hidden_layers)):
            types[layer] = SLIDING
        keys = self.decoder_keys("qwen3", types, dtype)
        if self.causal or (self.sliding_window and self.causal is not None):
            keys["is_causal"] = self.causal
        return keys

    def native_keys(self, dtype: str) -> dict[str, Any]:
        keys = self._decoder(dtype) | self.keys_named("block_size", "draft_vocab_size")
        # This form counts layers by their outputs.
        own = {"mask_token_id": self.mask_token_id, "target_layer_ids": as_output_ids(self.layers)}
        if "is_causal" in keys:
            own["causal"] = self.causal
        keys |= self.rope_keys_for_sglang | {"dflash_config": own}
        return {"architectures": [self.architecture]} | keys

    def speculators_keys(self, dtype: str) -> dict[str, Any] | None:
        """None for layers of which only some are causal, since vLLM cannot read that there."""
        if self.causal is None:
            return None
        named = {"architectures": [self.architecture], "speculators_model_type": self.algorithm}
        outer = self.keys_named(LAYERS, "mask_token_id", "block_size", "draft_vocab_size")
        outer |= self.keys_named("sample_from_anchor") | self.own_keys()
        outer["sliding_window_non_causal"] = not self.causal
        return named | outer | {"dtype": dtype, DECODER: self._decoder(dtype)}

    @classmethod
    def respelt(cls, keys: dict[str, Any]) -> dict[str, Any]:
        """A flat config, with other trainers' names for a successor's own keys made ours."""
        return keys

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Read a config, whoever wrote it."""
        if (folder / _MASK_EMBEDDING).exists():
            message = f"{folder} has a {_MASK_EMBEDDING}, which only a serving engine applies"
            raise StepError("unsupported-draft", message)
        keys = cls.respelt(flattened(config_of(folder, cls.algorithm)))
        return cls.from_keys(folder, keys, cls.fixed, rope_base=1_000_000.0)
