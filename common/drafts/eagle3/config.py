"""The shape of an EAGLE3 draft."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

from ...formats.names import as_output_ids
from ...targets.config import TargetShape
from ..config import DraftConfig, sizes_for, without_nulls
from .options import Eagle3Options, default_layers

ARCHITECTURE = "LlamaForCausalLMEagle3"
_LAYERS = "eagle_aux_hidden_state_layer_ids"
_NORMS = ("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output")
_OUTER = (*_NORMS, _LAYERS, "draft_vocab_size")
_FIXED: dict[str, object] = {
    "model_type": "llama",
    "num_hidden_layers": 1,
    "hidden_act": "silu",
    "attention_bias": False,
}


def _flattened(target_depth: int, stored: dict[str, Any]) -> dict[str, Any]:
    """A native or `speculators` config as one flat mapping, with layers counted by their inputs."""
    if "transformer_layer_config" in stored:
        outer = {key: stored[key] for key in _OUTER if key in stored}
        stored = {"norm_before_residual": True} | stored["transformer_layer_config"] | outer
    stored = without_nulls(stored)
    nested, usual = stored.get("eagle_config", {}), list(default_layers(target_depth))
    defaults: dict[str, Any] = {key: nested.get(key, False) for key in _NORMS}
    # Writers count the nested ids in two ways, so only the usual layers can be told for sure.
    if (nested.get(_LAYERS) or usual) in (usual, as_output_ids(usual)):
        defaults[_LAYERS] = usual
    return defaults | stored


@dataclass(frozen=True)
class Eagle3Config(DraftConfig):
    eagle_aux_hidden_state_layer_ids: list[int]
    norm_before_residual: bool = False
    norm_before_fc: bool = False
    fc_norm: bool = False
    norm_output: bool = False

    @property
    def layers(self) -> list[int]:
        return self.eagle_aux_hidden_state_layer_ids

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

    def _shared_keys(self, dtype: str) -> dict[str, Any]:
        keys = {
            "dtype": dtype,
            "tie_word_embeddings": False,
            # vLLM sizes `fc` from this, not from the list of layer ids.
            "num_aux_hidden_states": len(self.layers),
        }
        return keys | _FIXED | asdict(self)

    def native_keys(self, dtype: str) -> dict[str, Any]:
        # vLLM prefers the top-level ids. SGLang reads only these, and counts layers by outputs.
        outputs = as_output_ids(self.layers)
        for_sglang = {"eagle_config": {"use_aux_hidden_state": True, _LAYERS: outputs}}
        for_sglang |= self.rope_keys_for_sglang
        return {"architectures": [ARCHITECTURE]} | self._shared_keys(dtype) | for_sglang

    def speculators_keys(self, dtype: str) -> dict[str, Any]:
        layer = self._shared_keys(dtype)
        outer = {key: layer.pop(key) for key in _OUTER}
        named = {"architectures": ["Eagle3DraftModel"], "speculators_model_type": "eagle3"}
        return named | outer | {"dtype": dtype, "transformer_layer_config": layer}

    @classmethod
    def read(cls, folder: Path, target_depth: int) -> "Eagle3Config":
        """Read a config in the native form or in that of `speculators`, whoever wrote it."""
        return cls._read(folder, partial(_flattened, target_depth), _FIXED, 10_000.0)
