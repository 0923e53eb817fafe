"""What a `config.json` says about a target's text model. No heavy import: the dry run uses it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..errors import StepError

_NESTING = ("thinker_config", "text_config", "llm_config", "language_config")


def text_config(config: Mapping[str, Any]) -> Mapping[str, Any]:
    for key in _NESTING:
        if isinstance(config.get(key), Mapping):
            return text_config(config[key])
    return config


def _first(config: Mapping[str, Any], *keys: str) -> Any:
    return next((config[key] for key in keys if config.get(key) is not None), None)


def _rope(config: Mapping[str, Any]) -> dict[str, Any]:
    """Rope settings in transformers 5's form. The base is absent if the config gives none."""
    rope = dict(_first(config, "rope_parameters", "rope_scaling") or {})
    if isinstance(rope.get("full_attention"), Mapping):
        rope = dict(rope["full_attention"])
    for key in ("rope_theta", "partial_rotary_factor"):
        if isinstance(config.get(key), int | float):
            rope.setdefault(key, config[key])
    rope.setdefault("rope_type", rope.get("type", "default"))
    return {key: value for key, value in rope.items() if key != "type" and value is not None}


@dataclass(frozen=True)
class TargetShape:
    layers: int
    hidden_size: int
    vocab_size: int
    attention_heads: int
    kv_heads: int
    head_size: int
    intermediate_size: int | None
    max_positions: int | None
    norm_eps: float
    rope: dict[str, Any]
    tied_head: bool
    logit_scale: float
    logit_cap: float | None

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> "TargetShape":
        text = text_config(config)

        def required(*keys: str) -> int:
            value = _first(text, *keys)
            if not isinstance(value, int) or value < 1:
                raise StepError("unsupported-model", f"the model's config gives no {keys[0]}")
            return value

        hidden_size = required("hidden_size", "n_embd")
        heads = required("num_attention_heads", "n_head")
        return cls(
            layers=required("num_hidden_layers", "n_layer"),
            hidden_size=hidden_size,
            vocab_size=required("vocab_size"),
            attention_heads=heads,
            kv_heads=text.get("num_key_value_heads") or heads,
            head_size=text.get("head_dim") or hidden_size // heads,
            intermediate_size=_first(text, "intermediate_size", "n_inner"),
            max_positions=_first(text, "max_position_embeddings", "n_positions"),
            norm_eps=text.get("rms_norm_eps") or 1e-6,
            rope=_rope(text),
            tied_head=text.get("tie_word_embeddings") is not False
            or bool(config.get("tie_word_embeddings")),
            logit_scale=(text.get("logit_scale") or 1.0) / (text.get("logits_scaling") or 1.0),
            logit_cap=text.get("final_logit_softcapping"),
        )
