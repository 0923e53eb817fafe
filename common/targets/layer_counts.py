"""How many layers of each kind a target has: attention or recurrent, dense or with experts.

Every maker has its own keys for this, so the rules go by key and not by family.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from .config import TargetShape

_RECURRENT_WORDS = ("linear", "mamba", "conv", "recurrent")
_WINDOW_WORDS = ("sliding", "chunked")
_PATTERN_LETTERS = {"M": "mamba", "*": "attention", "-": "mlp", "E": "moe"}


def number(text: Mapping[str, Any], *keys: str) -> int:
    """The first positive whole number under one of `keys`, or 0."""
    for key in keys:
        value = text.get(key)
        if type(value) is int and value > 0:
            return value
    return 0


def expert_count(text: Mapping[str, Any]) -> int:
    """The routed experts of one layer. It is 0 for a dense model."""
    count = number(text, "n_routed_experts", "num_experts", "num_local_experts", "moe_num_experts")
    if count < 2 or text.get("enable_moe_block") is False:
        return 0
    return count


def _list(text: Mapping[str, Any], *keys: str) -> list[Any]:
    for key in keys:
        if isinstance(text.get(key), list):
            return list(text[key])
    return []


def _count(kinds: list[Any], *words: str) -> int:
    return sum(any(word in str(kind) for word in words) for kind in kinds)


def _recurrent_layers(text: Mapping[str, Any], layers: int) -> int:
    """For a config that does not list each layer's kind."""
    period = number(text, "full_attention_interval", "attn_layer_period", "layer_group_size")
    if period:
        return layers - layers // period
    if isinstance(text.get("linear_attn_config"), Mapping):
        return len(_list(text["linear_attn_config"], "kda_layers"))
    attention = _list(text, "attn_layer_indices", "full_attn_idxs")
    if attention:
        return layers - len(attention)
    return _list(text, "attn_type_list").count(0)


def _windowed_layers(text: Mapping[str, Any], layers: int) -> int:
    """For a config that does not list each layer's kind."""
    period = number(text, "sliding_window_pattern")
    if period:
        return layers - layers // period
    return _list(text, "hybrid_layer_pattern").count(1)


def _expert_layers(text: Mapping[str, Any], layers: int) -> int:
    if not expert_count(text):
        return 0
    if _list(text, "mlp_layer_types"):
        return _count(text["mlp_layer_types"][:layers], "sparse", "moe")
    if _list(text, "moe_layer_freq"):
        return sum(map(bool, text["moe_layer_freq"][:layers]))
    if _list(text, "moe_layers"):
        return len(text["moe_layers"])
    if isinstance(text.get("moe_layers_enum"), str):
        return len(text["moe_layers_enum"].split(","))
    dense = number(text, "first_k_dense_replace", "num_dense_layers", "moe_layer_start_index")
    dense += len(_list(text, "mlp_only_layers"))
    periods = ("interleave_moe_layer_step", "decoder_sparse_step", "expert_layer_period")
    return max(layers - dense, 0) // (number(text, *periods, "moe_layer_freq") or 1)


@dataclass(frozen=True)
class LayerCounts:
    """The number of layers that have each kind of block."""

    attention: int
    windowed: int
    """Those of `attention` whose cache stops growing, since they see only the latest tokens."""
    recurrent: int
    dense: int
    experts: int

    @classmethod
    def of(cls, shape: TargetShape) -> "LayerCounts":
        text, layers = shape.text, shape.layers
        # A list may go on past the last layer, to describe the MTP layers.
        kinds = _list(text, "layer_types", "layers_block_type")[:layers]
        if isinstance(text.get("hybrid_override_pattern"), str):
            kinds = [_PATTERN_LETTERS.get(letter) for letter in text["hybrid_override_pattern"]]
        recurrent, windowed = _count(kinds, *_RECURRENT_WORDS), _count(kinds, *_WINDOW_WORDS)
        dense, experts = kinds.count("mlp"), kinds.count("moe")
        if dense or experts:
            # In Nemotron-H a layer is a single block, and not a mixer with an MLP after it.
            return cls(layers - recurrent - dense - experts, windowed, recurrent, dense, experts)
        if number(text, "num_mem_blocks"):
            # Zamba2's layers are all Mamba, and some also run one of a few shared blocks.
            return cls(kinds.count("hybrid"), 0, layers, text["num_mem_blocks"], 0)
        if not kinds:
            recurrent, windowed = _recurrent_layers(text, layers), _windowed_layers(text, layers)
        attention = layers - recurrent
        if not recurrent and number(text, "mamba_d_ssm"):
            # Falcon-H1 runs attention and Mamba side by side in every layer.
            recurrent = layers
        experts = _expert_layers(text, layers)
        dense = layers - experts
        if text.get("enable_moe_block"):
            # Gemma 4 keeps its dense MLP beside the experts.
            dense = layers
        return cls(attention, windowed, recurrent, dense, experts)
