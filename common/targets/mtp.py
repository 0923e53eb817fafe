"""Gemma 4's attention layers and their K and V tensors, as an assistant needs them.

It also has the names of a target's own MTP head. The dry run uses it, so it imports no torch.
"""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from ..errors import StepError

HEAD_PREFIX = "mtp."
"""That of a native head's tensors."""
LENT_TO_HEAD = ("embed_tokens.weight", "shared_head.head.weight")
"""An appended head's copies of the target's tensors. Engines use the target's own instead."""
SLIDING, GLOBAL = "sliding_attention", "full_attention"
KV_TENSORS = {
    "input_layernorm": "input_layernorm.weight",
    "k_proj": "self_attn.k_proj.weight",
    "k_norm": "self_attn.k_norm.weight",
    "v_proj": "self_attn.v_proj.weight",
}


def appended_prefix(depth: int) -> str:
    """That of the tensors of a head which is stored as one more layer, after `depth` others."""
    return f"model.layers.{depth}."


def head_prefix(names: Collection[str]) -> str:
    """That of the head among a checkpoint's tensors. If it has none, no name starts with this."""
    found = (re.fullmatch(r"(model\.layers\.\d+\.)(enorm|eh_proj)\.weight", name) for name in names)
    return min((match[1] for match in found if match), default=HEAD_PREFIX)


@dataclass(frozen=True)
class Attention:
    """Of one Gemma 4 layer. A `window` counts the query's own position."""

    layer: int
    kind: str
    kv_heads: int
    head_size: int
    rope: dict[str, Any]
    window: int | None
    keys_are_values: bool


def attention_of(text: Mapping[str, Any], layer: int) -> Attention:
    """Published configs have `global_*` keys, and transformers saves them as `per_layer_config`."""
    kind = text["layer_types"][layer]
    own, shared = dict(text), kind == GLOBAL and bool(text.get("attention_k_eq_v"))
    listed = text.get("per_layer_config")
    if listed is not None:
        own |= next((keys for number, keys in listed.items() if int(number) == layer), {})
    elif kind == GLOBAL:
        own["head_dim"] = text.get("global_head_dim", 512)
        if shared and (heads := text.get("num_global_key_value_heads")):
            own["num_key_value_heads"] = heads
    window = None
    if kind == SLIDING:
        window = own["sliding_window"]
    rope = {"rope_type": "default"} | own["rope_parameters"][kind]
    return Attention(layer, kind, own["num_key_value_heads"], own["head_dim"], rope, window, shared)


def kv_sources(text: Mapping[str, Any]) -> dict[str, Attention]:
    """By kind: the last layer that computes keys and values of its own."""
    try:
        owners = range(len(text["layer_types"]) - (text.get("num_kv_shared_layers") or 0))
        last = {text["layer_types"][layer]: layer for layer in owners}
        return {kind: attention_of(text, last[kind]) for kind in (SLIDING, GLOBAL)}
    except KeyError as error:
        raise StepError("unsupported-model", f"an assistant needs the target's {error}") from None


def kv_role(kind: str, name: str) -> str:
    return f"kv.{kind}.{name}"


def kv_names(text: Mapping[str, Any], stored: Collection[str], embedding: str) -> dict[str, str]:
    """By role: the tensors that make those keys and values. The layers stand by the embedding."""
    decoder, names = embedding.removesuffix("embed_tokens.weight"), {}
    for kind, source in kv_sources(text).items():
        for name, ending in KV_TENSORS.items():
            if name != "v_proj" or not source.keys_are_values:
                names[kv_role(kind, name)] = f"{decoder}layers.{source.layer}.{ending}"
    missing = [name for name in names.values() if name not in stored]
    if missing:
        raise StepError("unsupported-model", f"an assistant needs the target's {missing[0]}")
    if text.get("attention_bias"):
        raise StepError("unsupported-model", "we cannot derive keys and values that have a bias")
    return names
