"""The shape that suits a Llama-style draft of a target, whatever the target's own layers are."""

import math
from dataclasses import dataclass
from typing import Any

from .config import TargetShape

_LATENT_HEAD_SIZE = 128
_LATENT_KV_HEADS = 8
_BASE_WITHOUT_ROPE = 10_000.0
# The scalings whose frequencies do not depend on the length so far, as a KV cache needs, each
# with the keys that a Llama layer reads. Others, such as `mscale`, belong to the target's layers.
ROPE_KEYS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
    "yarn": ("factor", "original_max_position_embeddings", "beta_fast", "beta_slow", "truncate"),
}


@dataclass(frozen=True)
class DraftGeometry:
    heads: int
    kv_heads: int
    head_size: int
    intermediate_size: int
    rope: dict[str, Any]


def _rope(target: dict[str, Any]) -> dict[str, Any]:
    if "rope_theta" not in target:
        return {"rope_type": "default", "rope_theta": _BASE_WITHOUT_ROPE}
    kind = "default"
    if target["rope_type"] in ROPE_KEYS:
        kind = target["rope_type"]
    kept = ("rope_theta", "partial_rotary_factor", *ROPE_KEYS[kind])
    return {"rope_type": kind} | {key: target[key] for key in kept if key in target}


def mrope_keys(target: TargetShape) -> dict[str, Any]:
    return {key: value for key, value in target.rope.items() if key.startswith("mrope_")}


def draft_width(hidden: int, target_width: object) -> int:
    """In a mixture of experts, the config's width may be that of one small expert, or missing."""
    if type(target_width) is int and target_width >= 1.5 * hidden:
        return target_width
    return 3 * hidden


def draft_geometry(target: TargetShape) -> DraftGeometry:
    hidden = target.hidden_size
    heads, kv_heads, head_size = target.attention_heads, target.kv_heads, target.head_size
    if target.latent_attention:
        # Its many heads share one small latent. As plain heads they would need a huge cache.
        head_size = min(_LATENT_HEAD_SIZE, hidden // 2)
        heads, kv_heads = hidden // head_size, _LATENT_KV_HEADS
    # transformers refuses a Llama config whose heads do not divide its hidden size.
    heads = next(count for count in range(heads, 0, -1) if hidden % count == 0)
    width = draft_width(hidden, target.intermediate_size)
    return DraftGeometry(heads, math.gcd(heads, kv_heads), head_size, width, _rope(target.rope))
