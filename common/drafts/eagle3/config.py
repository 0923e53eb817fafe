"""The shape of an EAGLE3 draft, under the keys of vLLM's native `config.json`."""

import json
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from ...errors import StepError
from ...targets.config import TargetShape
from ...targets.geometry import ROPE_KEYS, draft_geometry
from .options import Eagle3Options, Geometry, default_layers

ARCHITECTURE = "LlamaForCausalLMEagle3"
_LAYERS = "eagle_aux_hidden_state_layer_ids"
_BASE_ROPE: tuple[str, ...] = ("rope_theta", "partial_rotary_factor")
_NORMS = ("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output")

# What vLLM can vary and this implementation does not, each at the value that we compute.
_FIXED: dict[str, object] = {
    "model_type": "llama",
    "num_hidden_layers": 1,
    "hidden_act": "silu",
    "attention_bias": False,
}


def _rope(target: TargetShape, suited: dict[str, Any], geometry: Geometry) -> dict[str, Any]:
    rope = dict(suited)
    if geometry.rope_scaling is not None:
        unscaled = {key: rope[key] for key in _BASE_ROPE if key in rope}
        rope = unscaled | geometry.rope_scaling
        rope.setdefault("rope_type", rope.pop("type", "default"))
    elif (
        target.rope_bases
        and not geometry.rope_theta
        and rope["rope_theta"] not in target.rope_bases
    ):
        raise StepError(
            "rope-mismatch",
            f"the draft's rope base would be {rope['rope_theta']:g}, and the target's config has "
            f"{sorted(target.rope_bases)}; set eagle.eagle_architecture_config.rope_theta",
        )
    rope |= geometry.model_dump(include={"rope_theta", "partial_rotary_factor"}, exclude_none=True)
    if rope["rope_type"] not in ROPE_KEYS:
        raise StepError(
            "bad-argument", f"a draft's rope_type must be one of {', '.join(ROPE_KEYS)}"
        )
    return rope


def _flattened(stored: dict[str, Any]) -> dict[str, Any]:
    if "transformer_layer_config" in stored:
        outer = {
            key: stored[key] for key in (*_NORMS, _LAYERS, "draft_vocab_size") if key in stored
        }
        stored = {"norm_before_residual": True} | stored["transformer_layer_config"] | outer
    return {key: value for key, value in stored.items() if value is not None}


def _with_defaults(stored: dict[str, Any], target_depth: int) -> dict[str, Any]:
    """What vLLM assumes for the keys that other trainers leave out."""
    nested, usual = stored.get("eagle_config", {}), list(default_layers(target_depth))
    defaults: dict[str, Any] = {key: nested.get(key, False) for key in _NORMS}
    # Writers count the nested ids in two ways, so only the usual layers can be told for sure.
    if (nested.get(_LAYERS) or usual) in (usual, [layer - 1 for layer in usual]):
        defaults[_LAYERS] = usual
    if heads := stored.get("num_attention_heads"):
        defaults |= {
            "num_key_value_heads": heads,
            "head_dim": stored.get("hidden_size", 0) // heads,
        }
    if "vocab_size" in stored:
        defaults["draft_vocab_size"] = stored["vocab_size"]
    rope = {key: stored[key] for key in _BASE_ROPE if key in stored}
    rope |= stored.get("rope_scaling", {}) | stored.get("rope_parameters", {})
    rope = {"rope_type": rope.pop("type", "default"), "rope_theta": 10000.0} | rope
    return defaults | stored | {"rope_parameters": rope}


@dataclass(frozen=True)
class Eagle3Config:
    hidden_size: int
    intermediate_size: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    rms_norm_eps: float
    max_position_embeddings: int
    rope_parameters: dict[str, Any]
    vocab_size: int
    draft_vocab_size: int
    eagle_aux_hidden_state_layer_ids: list[int]
    norm_before_residual: bool = False
    norm_before_fc: bool = False
    fc_norm: bool = False
    norm_output: bool = False

    @classmethod
    def for_target(
        cls, target: TargetShape, layers: Sequence[int], options: Eagle3Options
    ) -> "Eagle3Config":
        geometry, suited = options.eagle_architecture_config, draft_geometry(target)
        heads = geometry.num_attention_heads or suited.heads
        kv_heads = geometry.num_key_value_heads or math.gcd(heads, suited.kv_heads)
        if heads % kv_heads or target.hidden_size % heads:
            raise StepError(
                "bad-argument",
                f"the draft's {heads} heads must divide the hidden size, {target.hidden_size}, "
                f"and be a multiple of its {kv_heads} KV heads",
            )
        return cls(
            hidden_size=target.hidden_size,
            intermediate_size=geometry.intermediate_size or suited.intermediate_size,
            num_attention_heads=heads,
            num_key_value_heads=kv_heads,
            head_dim=geometry.head_dim or suited.head_size,
            rms_norm_eps=target.norm_eps,
            max_position_embeddings=geometry.max_position_embeddings
            or target.max_positions
            or 8192,
            rope_parameters=_rope(target, suited.rope, geometry),
            vocab_size=target.vocab_size,
            draft_vocab_size=min(options.draft_vocab_size, target.vocab_size),
            eagle_aux_hidden_state_layer_ids=sorted(layers),
            **geometry.model_dump(include=set(_NORMS)),
        )

    def _native_keys(self, dtype: str) -> dict[str, Any]:
        keys = {
            "dtype": dtype,
            "tie_word_embeddings": False,
            # vLLM sizes `fc` from this, not from the list of layer ids.
            "num_aux_hidden_states": len(self.eagle_aux_hidden_state_layer_ids),
        }
        return keys | _FIXED | asdict(self)

    def write(self, folder: Path, dtype: str) -> None:
        # vLLM prefers the top-level ids. SGLang reads only these, and counts layers by outputs.
        outputs = [layer - 1 for layer in self.eagle_aux_hidden_state_layer_ids]
        for_sglang = {"eagle_config": {"use_aux_hidden_state": True, _LAYERS: outputs}}
        keys = {"architectures": [ARCHITECTURE]} | self._native_keys(dtype) | for_sglang
        (folder / "config.json").write_text(json.dumps(keys, indent=2) + "\n")

    def speculators_keys(self, dtype: str) -> dict[str, Any]:
        layer = self._native_keys(dtype)
        outer = {key: layer.pop(key) for key in (*_NORMS, _LAYERS, "draft_vocab_size")}
        named = {"architectures": ["Eagle3DraftModel"], "speculators_model_type": "eagle3"}
        return named | outer | {"dtype": dtype, "transformer_layer_config": layer}

    @classmethod
    def read(cls, folder: Path, target_depth: int) -> "Eagle3Config":
        """In the native form or in that of `speculators`, whoever wrote it."""
        path = folder / "config.json"
        try:
            stored = _with_defaults(_flattened(json.loads(path.read_bytes())), target_depth)
        except (OSError, ValueError, TypeError, AttributeError) as error:
            raise StepError("missing-input", f"cannot read the draft's {path}: {error}") from None
        problems = [f"it lacks {f.name}" for f in fields(cls) if f.name not in stored]
        if stored["rope_parameters"]["rope_type"] not in ROPE_KEYS:
            problems.append(f"its rope is {stored['rope_parameters']['rope_type']}")
        problems += [f"{k} is {stored[k]}" for k, v in _FIXED.items() if stored.get(k, v) != v]
        if problems:
            raise StepError(
                "unsupported-draft", f"{path} is no draft that we can decode: {'; '.join(problems)}"
            )
        return cls(**{field.name: stored[field.name] for field in fields(cls)})
