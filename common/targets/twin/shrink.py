"""Shrink any model's config, and keep its features.

The rules go by the names of keys, which transformers keeps alike across families, so they also
hold for a family that we have never met.
"""

import re
from collections.abc import Mapping
from typing import Any

from ..config import text_config

HIDDEN_SIZE = 128
HEADS = 4
HEAD_SIZE = HIDDEN_SIZE // HEADS
_LAYERS = range(5, 13)
_DEPTH = re.compile(r"(vt_)?(num_hidden_layers|n_layers?|num_layers|depth|encoder_layers)")
_DROPPED = ("quantization_config", "talker_config", "code2wav_config", "dtype", "torch_dtype")

# The first pattern that matches a whole key caps its value.
_CAPS = (
    (r"qk_(rope|nope)_head_dim", HEAD_SIZE // 2),
    (r"qk_head_dim", HEAD_SIZE),
    # With few heads, a sparse-attention indexer scores many keys alike, and ties fall freely.
    (r"index_n_heads", 32),
    # It must divide `index_topk`.
    (r"index_kpool", 4),
    (r"index_topk|sliding_window(_size)?|attention_chunk_size", 24),
    (r"mamba_(n|num)_heads", 2 * HIDDEN_SIZE // HEAD_SIZE),
    (r"mamba_d_ssm|mamba_d_inner", 2 * HIDDEN_SIZE),
    (r"(mamba_)?(n_groups|chunk_size)", 8),
    (r"(.*_)?(d_state|state_size)", 16),
    (r"(.*_)?(head_dim|head_size|d_head|lora_rank)|kv_channels|query_pre_attn_scalar", HEAD_SIZE),
    (r"rotary_dim", HEAD_SIZE // 2),
    (r"(.*_)?(key_value_heads|kv_heads)|linear_num_key_heads|num_attention_groups", HEADS // 2),
    (r"(.*_)?(heads|n_head)", HEADS),
    (r"(num_)?experts_per_tok(en)?|(moe_)?top_?k(_experts)?|moe_k|n_group", 2),
    (r"topk_group", 1),
    (r".*experts", 8),
    (r".*(intermediate|ffn|ff_dim|expert_dim|n_inner).*", 3 * HIDDEN_SIZE // 2),
    (r"hidden_size_per_layer_input|laurel_rank", 16),
    (
        r".*hidden_(size|dim)|d_model|n_embd|(.*_)?embed_dim|output_dim|output_proj_dims",
        HIDDEN_SIZE,
    ),
    (r"first_k_dense_replace|num_dense_layers|num_kv_shared_layers", 2),
    (r"num_nextn_predict_layers", 0),
)


def _capped(key: str, value: Any) -> Any:
    cap = next((cap for pattern, cap in _CAPS if re.fullmatch(pattern, key)), None)
    if cap is not None and type(value) is int:
        return min(value, cap)
    if cap is not None and isinstance(value, list):
        return [_capped(key, item) for item in value]
    return value


def _depth(config: Mapping[str, Any], real: int) -> int:
    """The fewest layers that show every kind of layer in the model's own order."""
    lists = [list(map(str, v)) for v in config.values() if isinstance(v, list) and len(v) == real]
    enough = (n for n in _LAYERS if all(set(kinds[:n]) == set(kinds) for kinds in lists))
    depth = next(enough, _LAYERS[0])
    # Bamba lists its few attention layers by number.
    depth = max(depth, min(config.get("attn_layer_indices") or [0]) + 1)
    # Layers that share an earlier one's KV need that one to exist.
    return min(real, depth * (2 if config.get("num_kv_shared_layers") else 1))


def _per_layer(key: str, value: Any, real: int, depth: int) -> Any:
    if key == "per_layer_config" and isinstance(value, Mapping):
        return {name: _shrunk(own) for name, own in value.items() if int(name) < depth}
    if isinstance(value, str) and "pattern" in key and len(value) == real:
        return value[:depth]
    if not isinstance(value, list) or "token" in key:
        return value
    is_per_layer = key == "intermediate_size" or not key.endswith(("_section", "_factor", "_size"))
    if len(value) >= real > depth and is_per_layer:
        return value[:depth]
    if key == "deepstack_visual_indexes":
        if value:
            return [0]
        return []
    if re.search("layer|ind(ices|exes)|idxs?$", key) and all(type(item) is int for item in value):
        return [item for item in value if item < depth]
    return value


def _rope(rope: Mapping[str, Any], config: Mapping[str, Any]) -> dict[str, Any]:
    """Lists that count rotated dimensions must follow the smaller head."""
    small = {k: _rope(v, config) if isinstance(v, Mapping) else v for k, v in rope.items()}
    factor = rope.get("partial_rotary_factor") or config.get("partial_rotary_factor") or 1
    pairs = int(HEAD_SIZE * factor) // 2
    sections = rope.get("mrope_section")
    if sections:
        share = pairs // len(sections)
        small["mrope_section"] = [
            pairs - share * (len(sections) - 1),
            *[share] * (len(sections) - 1),
        ]
    return small | {k: rope[k][:pairs] for k in ("long_factor", "short_factor") if rope.get(k)}


def _shrunk(config: Mapping[str, Any], text: Mapping[str, Any] | None = None) -> dict[str, Any]:
    real = next((v for k, v in config.items() if _DEPTH.fullmatch(k) and type(v) is int), 0)
    real = real or len(config.get("layers_block_type") or ())
    if config is text:
        depth = _depth(config, real)
    else:
        depth = min(real, 1)
    small: dict[str, Any] = {}
    for key, value in config.items():
        if key in _DROPPED:
            continue
        if _DEPTH.fullmatch(key) and type(value) is int:
            small[key] = min(value, depth)
        elif key.startswith("rope_") and isinstance(value, Mapping):
            small[key] = _rope(value, config)
        elif key.endswith("_config") and key != "per_layer_config" and isinstance(value, Mapping):
            small[key] = _shrunk(value, text)
        else:
            small[key] = _capped(key, _per_layer(key, value, real, depth) if real else value)
    # Where every head has its own KV, as in latent attention, that must stay so.
    heads = config.get("num_attention_heads")
    if heads and config.get("num_key_value_heads") == heads:
        small["num_key_value_heads"] = small["num_attention_heads"]
    if small.get("mamba_d_head") and type(small.get("mamba_n_heads")) is int:
        small["mamba_d_head"] = HEAD_SIZE
    if config.get("qk_rope_head_dim") and config.get("head_dim") == config["qk_rope_head_dim"]:
        small["head_dim"] = small["qk_rope_head_dim"]
    return small


def shrink(config: Mapping[str, Any]) -> dict[str, Any]:
    return _shrunk(config, text_config(config))


def with_vocabulary(
    config: Mapping[str, Any], size: int, first_free: int, known: Mapping[str, int]
) -> dict[str, Any]:
    """A stand-in tokenizer uses the ids below `first_free`, so move special ids above them.

    It has tokens of its own for the `known` keys.
    """
    moved: dict[int, int] = {}

    def convert(key: str, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {name: convert(str(name), item) for name, item in value.items()}
        if isinstance(value, list):
            return [convert(key, item) for item in value]
        if type(value) is int and re.search(r"_token_(ids?|index)$", key):
            return known.get(key) or moved.setdefault(value, first_free + len(moved))
        if "vocab_size" in key and type(value) is int:
            return size
        return value

    converted: dict[str, Any] = convert("", config)
    return converted
