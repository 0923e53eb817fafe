"""A target's size in memory, worked out from its config: its weights and its KV cache.

Biases, norms, routers and MTP layers are left out of the weights.
"""

from collections.abc import Mapping
from typing import Any

from .config import TargetShape
from .layer_counts import LayerCounts, expert_count, number
from .recurrent import recurrent_block
from .weight_widths import Part, part_widths

_UNGATED_ACTIVATIONS = ("relu2", "relu", "xielu", "gelu", "gelu_new", "gelu_fast")
_SHARED_EXPERT_WIDTHS = (
    "shared_expert_intermediate_size",
    "moe_shared_expert_intermediate_size",
    "shared_intermediate_size",
    "share_expert_dim",
)
_SHARED_EXPERT_COUNTS = ("n_shared_experts", "num_shared_experts", "moe_num_shared_experts")


def _latent_attention(shape: TargetShape) -> int:
    text, hidden, heads = shape.text, shape.hidden_size, shape.attention_heads
    latent, query = number(text, "kv_lora_rank"), number(text, "q_lora_rank")
    plain, rotated = number(text, "qk_nope_head_dim"), number(text, "qk_rope_head_dim")
    value = number(text, "v_head_dim")
    down = hidden * (query + latent + rotated)
    up = heads * ((query or hidden) * (plain + rotated) + latent * (plain + value))
    return down + up + heads * value * hidden


def _attention(shape: TargetShape) -> int:
    """The parameters of one attention block."""
    if shape.latent_attention:
        return _latent_attention(shape)
    text, hidden = shape.text, shape.hidden_size
    width = shape.attention_heads * shape.head_size
    keys_and_values = 2 * hidden * shape.kv_heads * shape.head_size
    output_rank = number(text, "o_lora_rank")
    if output_rank:
        # DeepSeek-V4 factors its queries, and its output in groups.
        queries = number(text, "q_lora_rank") * (hidden + width)
        return queries + keys_and_values + output_rank * (width + number(text, "o_groups") * hidden)
    if text.get("attn_output_gate"):
        return 3 * hidden * width + keys_and_values
    return 2 * hidden * width + keys_and_values


def _mlp_matrices(text: Mapping[str, Any]) -> int:
    """Three in a gated MLP, else two. Gemma gates its GELU."""
    keys = ("mlp_hidden_act", "hidden_act", "activation_function", "activation")
    is_plain = any(text.get(key) in _UNGATED_ACTIVATIONS for key in keys)
    if text.get("model_type") == "starcoder2":
        return 2
    if is_plain and not str(text.get("model_type")).startswith(("gemma", "bitnet", "zamba")):
        return 2
    return 3


def _encoders(config: Mapping[str, Any]) -> int:
    """The parameters of the vision and audio encoders, at 12 × width² for a layer."""
    total = 0
    for key in ("vision_config", "audio_config"):
        own = (config.get("thinker_config") or config).get(key) or {}
        width = number(own, "embed_dim", "hidden_size", "d_model")
        total += 12 * width**2 * number(own, "depth", "num_hidden_layers", "encoder_layers")
    return total


def _searched_layers(shape: TargetShape) -> dict[Part, int]:
    """The parameters of a Llama-Nemotron, whose `block_configs` give each layer its own widths."""
    hidden, mixers, mlps = shape.hidden_size, 0, 0
    for block in shape.text["block_configs"]:
        group = number(block.get("attention") or {}, "n_heads_in_group")
        if group:
            mixers += 2 * hidden * (hidden + hidden // group)
        mlps += int(2 * hidden**2 * ((block.get("ffn") or {}).get("ffn_mult") or 0))
    return {"mixers": mixers, "mlps": mlps}


def parameters(config: Mapping[str, Any], shape: TargetShape) -> dict[Part, int] | None:
    """The number of weights in each part. None if the config does not give the width of an MLP."""
    text, hidden, layers = shape.text, shape.hidden_size, LayerCounts.of(shape)
    usual = number(text, "intermediate_size", "n_inner", "ffn_dim", "ffn_hidden_size")
    dense = number(text, "dense_intermediate_size", "intermediate_size_mlp") or usual
    expert = number(text, "moe_intermediate_size", "expert_ffn_hidden_size") or usual
    shared = number(text, *_SHARED_EXPERT_WIDTHS) or number(text, *_SHARED_EXPERT_COUNTS) * expert
    # Some project a token down before they route it.
    expert_input = number(text, "moe_latent_size", "routed_expert_hidden_size") or hidden
    if "intermediate_size_mlp" in text:
        # Llama 4 has one shared expert, which its config does not mention.
        shared = expert
    if text.get("block_auto_adjust_ff_dim"):
        # LFM2 states the width that an MLP without a gate would have.
        dense = dense * 2 // 3
    # The small Gemmas have a further embedding for each layer.
    layer_tables = shape.layers * number(text, "vocab_size_per_layer_input")
    layer_tables *= number(text, "hidden_size_per_layer_input")
    matrices, table = _mlp_matrices(text), shape.vocab_size * hidden
    counts: dict[Part, int] = {
        "mixers": layers.attention * _attention(shape),
        "mlps": layers.dense * matrices * hidden * dense,
        "shared_experts": layers.experts * matrices * hidden * shared,
        "experts": layers.experts * matrices * expert_input * expert * expert_count(text),
        "head": table,
        "unquantised": table + layer_tables + _encoders(config),
    }
    if shape.tied_head:
        counts["head"] = 0
    if layers.recurrent:
        counts["mixers"] += layers.recurrent * recurrent_block(shape).parameters
    if shape.type == "nemotron-nas":
        counts |= _searched_layers(shape)
    if not (counts["mlps"] or counts["experts"]):
        return None
    return counts


def weights_gb(config: Mapping[str, Any], shape: TargetShape) -> float | None:
    """The size of the weights as they are stored. None if their number or format is not known."""
    counts, layers = parameters(config, shape), LayerCounts.of(shape)
    having: dict[Part, int] = {
        "mixers": layers.attention + layers.recurrent,
        "mlps": layers.dense,
        "shared_experts": layers.experts,
        "experts": layers.experts,
        "head": 1,
        "unquantised": 1,
    }
    widths = part_widths(config, having)
    if counts is None or widths is None:
        return None
    return sum(count * widths[part] for part, count in counts.items()) / 1e9


def cache_values(shape: TargetShape) -> int:
    """The values that the KV cache gains with one more token of a long sequence."""
    text, layers = shape.text, LayerCounts.of(shape)
    growing = layers.attention - layers.windowed
    if shape.latent_attention:
        return growing * (number(text, "kv_lora_rank") + number(text, "qk_rope_head_dim"))
    if isinstance(text.get("compress_ratios"), list):
        # DeepSeek-V4 keeps one vector for each group of that many tokens.
        return int(sum(shape.head_size / ratio for ratio in text["compress_ratios"] if ratio))
    kv_heads = number(text, "num_global_key_value_heads") or shape.kv_heads
    return int(growing * 2 * kv_heads * (number(text, "global_head_dim") or shape.head_size))
