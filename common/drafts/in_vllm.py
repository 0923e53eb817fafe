"""What a draft's config says, and vLLM does not read.

vLLM then runs the draft otherwise than it was trained. The output stays right, and only the
acceptance falls. No heavy import.
"""

import json
from collections.abc import Mapping
from typing import Any

from .eagle3.options import LAYERS, default_layers, stated_layers
from .layouts import (
    DECODER,
    SLIDING,
    algorithm_in,
    architecture_of,
    drafts_from_anchor,
    layer_types_of,
    section,
    without_nulls,
)

_DSPARK_KEYS = ("markov_rank", "enable_confidence_head", "confidence_head_with_markov")


def _add(keys: Mapping[str, Any]) -> str:
    return f"Add {json.dumps(keys)[1:-1]} at the top of its config.json"


def _of_eagle3(keys: dict[str, Any], depth: int) -> dict[str, str]:
    found, nested, layers = {}, section(keys, "eagle_config"), stated_layers(keys, depth)
    if not isinstance(layers, list):
        return {}
    if LAYERS not in keys and layers != list(default_layers(depth)):
        found[LAYERS] = (
            f"vLLM on a GPU takes no layers from eagle_config, and gives the draft the inputs of "
            f"{list(default_layers(depth))}. {_add({LAYERS: layers})}"
        )
    sizing = section(keys, DECODER) or keys
    joined = sizing.get("num_aux_hidden_states") or len(nested.get(LAYERS) or range(3))
    if joined != len(layers):
        sized = _add({"num_aux_hidden_states": len(layers)})
        found["num_aux_hidden_states"] = f"vLLM sizes fc for {joined} layers. {sized}"
    for norm in ("norm_before_residual", "fc_norm", "norm_output"):
        if nested.get(norm) and norm not in keys:
            found[norm] = f"vLLM does not read {norm} from eagle_config. {_add({norm: True})}"
    return found


def _of_dspark(keys: dict[str, Any]) -> dict[str, str]:
    found, nested = {}, section(keys, "dflash_config")
    if "DSpark" not in architecture_of(keys):
        found["architectures"] = (
            f"vLLM has no DSpark class named {architecture_of(keys)}. Set architectures to "
            '["Qwen3DSparkModel"], and name the tensors markov_head.* and confidence_head.proj.*'
        )
    unread = {key: nested[key] for key in _DSPARK_KEYS if key in nested and key not in keys}
    if unread:
        found["dflash_config"] = f"vLLM reads DSpark's keys only at the top. {_add(unread)}"
    if "sample_from_anchor" not in keys and not drafts_from_anchor(keys):
        found["sample_from_anchor"] = (
            f"vLLM lets the anchor draft a token. {_add({'sample_from_anchor': False})}"
        )
    return found


def unread_by_vllm(stored: Mapping[str, Any], depth: int) -> dict[str, str]:
    """By key of the draft's config: what vLLM does instead, and the fix.

    `depth` is the target's number of layers.
    """
    keys, algorithm = without_nulls(stored), algorithm_in(stored)
    found = {}
    if algorithm == "eagle3":
        found = _of_eagle3(keys, depth)
    elif algorithm == "dspark" and DECODER not in keys:
        found = _of_dspark(keys)
    decoder = section(keys, DECODER) or keys
    types = layer_types_of(decoder)
    # transformers derives the types itself, but only for Qwen.
    is_derived = str(decoder.get("model_type")).startswith("qwen")
    if SLIDING in types and "layer_types" not in decoder and not is_derived:
        typed = _add({"layer_types": types})
        found["use_sliding_window"] = f"vLLM attends to the whole context. {typed}"
    return found
