"""The shape of an EAGLE3 draft."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...formats.names import as_output_ids
from ...targets.config import TargetShape
from ..config import DraftConfig, sizes_for
from ..layouts import (
    DECODER,
    FULL,
    SLIDING,
    architecture_of,
    config_of,
    layer_types_of,
    section,
    without_nulls,
)
from .options import LAYERS, Eagle3Options, stated_layers

ARCHITECTURE, QWEN3_ARCHITECTURE = "LlamaForCausalLMEagle3", "Eagle3Qwen3ForCausalLM"
_NORMS = ("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output")
_OUTER = (*_NORMS, LAYERS, "draft_vocab_size")
_FIXED: dict[str, object] = {
    "num_hidden_layers": 1,
    "parallel_drafting": False,
    # Model-Optimizer's variants.
    "parallel_draft_step": 1,
    "use_input_layernorm_in_first_layer": True,
    "use_last_layernorm": True,
    "use_mtp_layernorm": False,
}


def _flattened(stored: dict[str, Any], target_depth: int) -> dict[str, Any]:
    """A config of any layout as one flat mapping, with layers counted by their inputs."""
    keys = without_nulls(stored)
    # vLLM picks the kind of layer by the architecture, which speculators derives from the type.
    is_qwen3 = architecture_of(stored) in (QWEN3_ARCHITECTURE, "Qwen3ForCausalLM")
    if DECODER in stored:
        outer = {key: keys[key] for key in (*_OUTER, "target_hidden_size") if key in keys}
        keys = {"norm_before_residual": True} | section(stored, DECODER) | outer
        is_qwen3 = keys.get("model_type") == "qwen3"
    nested = section(keys, "eagle_config")
    keys = {k: nested[k] for k in (*_NORMS, *_FIXED, "use_aux_hidden_state") if k in nested} | keys
    keys.pop("num_aux_hidden_states", None)
    keys[LAYERS] = stated_layers(keys, target_depth)
    return keys | {"layer_types": layer_types_of(keys), "norms_heads": is_qwen3}


@dataclass(frozen=True, kw_only=True)
class Eagle3Config(DraftConfig):
    eagle_aux_hidden_state_layer_ids: list[int]
    norm_before_residual: bool = False
    norm_before_fc: bool = False
    fc_norm: bool = False
    norm_output: bool = False
    norms_heads: bool = False
    """Whether its layer is Qwen3's, which norms queries and keys, and not Llama's."""

    @property
    def layers(self) -> list[int]:
        # In whatever order they are listed, engines join the states in this one.
        return sorted(set(self.eagle_aux_hidden_state_layer_ids))

    @classmethod
    def for_target(
        cls, target: TargetShape, layers: Sequence[int], options: Eagle3Options
    ) -> "Eagle3Config":
        geometry = options.eagle_architecture_config
        return cls(
            **sizes_for(target, geometry, options.draft_positions),
            draft_vocab_size=min(options.draft_vocab_size, target.vocab_size),
            eagle_aux_hidden_state_layer_ids=sorted(layers),
            **geometry.model_dump(include=set(_NORMS)),
        )

    def _decoder(self, dtype: str) -> dict[str, Any]:
        model_type, layer_type = "llama", FULL
        if self.norms_heads:
            model_type = "qwen3"
        if self.sliding_window:
            layer_type = SLIDING
        # vLLM sizes `fc` from this, not from the list of layer ids.
        sizing = {"num_aux_hidden_states": len(self.layers)}
        return self.decoder_keys(model_type, [layer_type], dtype) | sizing

    def native_keys(self, dtype: str) -> dict[str, Any]:
        architecture = ARCHITECTURE
        if self.norms_heads:
            architecture = QWEN3_ARCHITECTURE
        # vLLM prefers the top-level ids. SGLang reads only these, and counts layers by outputs.
        outputs = as_output_ids(self.layers)
        for_sglang = {"eagle_config": {"use_aux_hidden_state": True, LAYERS: outputs}}
        for_sglang |= self.rope_keys_for_sglang
        own = self._decoder(dtype) | self.keys_named(*_OUTER)
        return {"architectures": [architecture]} | own | for_sglang

    def speculators_keys(self, dtype: str) -> dict[str, Any]:
        named = {"architectures": ["Eagle3DraftModel"], "speculators_model_type": "eagle3"}
        return named | self.keys_named(*_OUTER) | {"dtype": dtype, DECODER: self._decoder(dtype)}

    @classmethod
    def read(cls, folder: Path, target_depth: int) -> "Eagle3Config":
        """Read a config, whoever wrote it."""
        keys = _flattened(config_of(folder, "eagle3"), target_depth)
        return cls.from_keys(folder, keys, _FIXED, rope_base=10_000.0)
