"""A target's size in memory, worked out from its config."""

from collections.abc import Mapping
from typing import Any

from .config import TargetShape

# With the scales that a block of quantised weights carries.
BYTES_PER_WEIGHT = {
    "fp32": 4.0,
    "bf16": 2.0,
    "fp16": 2.0,
    "fp8": 1.0,
    "int8": 1.0,
    "int4": 0.5625,
    "nvfp4": 0.5625,
    "mxfp4": 0.53125,
}
_EXPERT_COUNTS = ("n_routed_experts", "num_experts", "num_local_experts", "moe_num_experts")


def _attention(text: Mapping[str, Any], shape: TargetShape) -> int:
    hidden, heads = shape.hidden_size, shape.attention_heads
    latent = text.get("kv_lora_rank")
    if not latent:
        return 2 * hidden * shape.head_size * (heads + shape.kv_heads)
    plain, rotated = text.get("qk_nope_head_dim", 0), text.get("qk_rope_head_dim", 0)
    value, query = text.get("v_head_dim", 0), text.get("q_lora_rank") or hidden
    down = hidden * (query + latent + rotated)
    up = heads * (query * (plain + rotated) + latent * (plain + value) + value * hidden)
    return int(down + up)


def weights_gb(text: Mapping[str, Any], shape: TargetShape, stored_as: str | None) -> float | None:
    """Roughly: every MLP counts as gated, and vision towers and MTP layers are left out."""
    width = BYTES_PER_WEIGHT.get(stored_as or "bf16")
    experts = next((text[key] for key in _EXPERT_COUNTS if text.get(key)), 0)
    expert_size = text.get("moe_intermediate_size") or shape.intermediate_size
    if width is None or not isinstance(expert_size, int) or not isinstance(experts, int):
        return None
    dense = (text.get("first_k_dense_replace") or 0) if experts else shape.layers
    routed = (shape.layers - dense) * experts * expert_size * 3 * shape.hidden_size
    rest = dense * (shape.intermediate_size or 0) * 3 * shape.hidden_size
    rest += shape.layers * _attention(text, shape)
    tables = shape.vocab_size * shape.hidden_size * (1 if shape.tied_head else 2)
    unquantised = max(width, 2)
    # A four-bit mixture of experts keeps all but its experts in 16 bits.
    rest_width = unquantised if experts and width < 1 else width
    return float(routed * width + rest * rest_width + tables * unquantised) / 1e9


def cache_values(text: Mapping[str, Any], shape: TargetShape) -> int:
    """Linear and sliding layers keep a state that stops growing, so they do not count."""
    kinds = text.get("layer_types") or ["full"] * min(shape.layers, 10_000)
    growing = sum(not any(w in kind for w in ("linear", "sliding", "mamba")) for kind in kinds)
    latent = text.get("kv_lora_rank")
    if latent:
        return int(growing * (latent + text.get("qk_rope_head_dim", 0)))
    return int(growing * 2 * shape.kv_heads * shape.head_size)
