"""What a `config.json` says about a target's text model. No heavy import: the dry run uses it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from ..errors import StepError
from ..prompts.content import KINDS
from .families import Family, family_of
from .mtp import kv_sources

_NESTING = ("thinker_config", "text_config", "llm_config", "language_config")


_NORM_EPS = ("rms_norm_eps", "layer_norm_eps", "layer_norm_epsilon", "norm_eps", "norm_epsilon")


def text_config(config: Mapping[str, Any]) -> Mapping[str, Any]:
    for key in _NESTING:
        if isinstance(config.get(key), Mapping):
            return text_config(config[key])
    return config


def _first(config: Mapping[str, Any], *keys: str) -> Any:
    return next((config[key] for key in keys if config.get(key) is not None), None)


def _anywhere(config: Mapping[str, Any], key: str) -> Iterator[Any]:
    """The values under `key` at any depth, with lists spread out."""
    for name, value in config.items():
        if isinstance(value, Mapping):
            yield from _anywhere(value, key)
        elif name == key and value is not None:
            yield from value if isinstance(value, list) else [value]


def nested_values(config: Mapping[str, Any], key: str) -> Iterator[Any]:
    """The values under `key`, the outermost first. The parts that only speak are left out."""
    if config.get(key) is not None:
        yield config[key]
    for name, value in config.items():
        if isinstance(value, Mapping) and name != "talker_config":
            yield from nested_values(value, key)


def _placeholders(config: Mapping[str, Any]) -> dict[str, int]:
    found = {}
    for kind in KINDS:
        keys = [f"{kind}_token_id", f"{kind}_token_index"]
        if kind != "audio":
            keys.append("media_placeholder_token_id")
        ids = (value for key in keys for value in nested_values(config, key))
        token = next(ids, None)
        if isinstance(token, int):
            found[kind] = token
    return found


def _rope(config: Mapping[str, Any]) -> dict[str, Any]:
    """Rope settings in transformers 5's form. The base is absent if the config gives none."""
    rope = dict(_first(config, "rope_parameters", "rope_scaling") or {})
    if isinstance(rope.get("full_attention"), Mapping):
        rope = dict(rope["full_attention"])
    for key in ("rope_theta", "partial_rotary_factor"):
        # Some give a value for each layer.
        value = next(_anywhere({key: config.get(key)}, key), None)
        if isinstance(value, int | float):
            rope.setdefault(key, value)
    rope.setdefault("rope_type", rope.get("type", "default"))
    return {key: value for key, value in rope.items() if key != "type" and value is not None}


def _logit_scale(text: Mapping[str, Any], hidden_size: int) -> float:
    """The factor between the head's product and the logits. Families state it in three ways."""
    scale: float = _first(text, "logit_scale", "lm_head_multiplier") or 1.0
    scale /= _first(text, "logits_scaling", "logits_mup_width_multiplier") or 1.0
    if text.get("dim_model_base"):
        scale *= text["dim_model_base"] / hidden_size
    return scale


def _intermediate_size(text: Mapping[str, Any]) -> int | None:
    """The MLP's width, or the widest where each layer has its own."""
    size: int | list[int] | None = _first(text, "intermediate_size", "n_inner")
    if isinstance(size, list):
        return max(size, default=None)
    return size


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
    latent_attention: bool
    rope_bases: frozenset[float]
    """Every base that the config states, anywhere: a second opinion on `rope`."""
    first_clean_layer: int
    """Deepstack models add image features to their first layers, and engines differ on whether
    a captured state holds them. This is the first layer whose input they all agree on."""
    placeholders: dict[str, int]
    """By kind of media that it takes: the token that stands for a piece of one."""
    type: str | None
    text: Mapping[str, Any]
    """The text model's own keys."""

    @property
    def family(self) -> Family:
        return family_of(self.type, "")

    @property
    def kv_layers(self) -> tuple[int, ...]:
        """Those whose keys and values its assistant reads, if its family has one."""
        if self.family.mtp != "assistant":
            return ()
        return tuple(sorted(source.layer for source in kv_sources(self.text).values()))

    @property
    def has_mrope(self) -> bool:
        return "mrope_section" in self.rope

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
        deepstack = len(list(_anywhere(config, "deepstack_visual_indexes")))
        kinds = _first(text, "layer_types", "layers_block_type")
        if isinstance(kinds, list):
            text = {"num_layers": len(kinds), **text}
        return cls(
            layers=required("num_hidden_layers", "n_layer", "num_layers"),
            hidden_size=hidden_size,
            vocab_size=required("vocab_size"),
            attention_heads=heads,
            kv_heads=_first(text, "num_key_value_heads", "num_attention_groups") or heads,
            head_size=text.get("head_dim") or hidden_size // heads,
            intermediate_size=_intermediate_size(text),
            max_positions=_first(text, "max_position_embeddings", "n_positions"),
            norm_eps=_first(text, *_NORM_EPS) or 1e-6,
            rope=_rope(text),
            tied_head=text.get("tie_word_embeddings") is not False
            or bool(config.get("tie_word_embeddings")),
            logit_scale=_logit_scale(text, hidden_size),
            logit_cap=text.get("final_logit_softcapping"),
            latent_attention=bool(text.get("kv_lora_rank")),
            rope_bases=frozenset(
                b for b in _anywhere(text, "rope_theta") if type(b) in (int, float)
            ),
            first_clean_layer=deepstack + 1 if deepstack else 0,
            placeholders=_placeholders(config),
            type=config.get("model_type"),
            text=text,
        )
