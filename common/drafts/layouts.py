"""The layouts in which trainers write a draft's `config.json`, and how to tell its algorithm.

SpecForge, EAGLE, AngelSlim and Model-Optimizer write a transformers config, and keep some keys in
`eagle_config` or `dflash_config`. speculators keeps the decoder's keys in a section instead.
No heavy import: the dry run uses it.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..errors import StepError

FILE = "config.json"
SLIDING, FULL = "sliding_attention", "full_attention"
DECODER = "transformer_layer_config"
BASE_ROPE = ("rope_theta", "partial_rotary_factor")
# What transformers' Qwen configs assume: so many layers come before the first sliding one.
_QWEN_FULL_LAYERS = 28


def read_config(folder: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((folder / FILE).read_bytes()))
    except (OSError, ValueError, TypeError, RecursionError) as error:
        raise StepError("missing-input", f"cannot read {folder / FILE}: {error}") from None


def without_nulls(stored: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in stored.items() if value is not None}


def section(stored: Mapping[str, Any], key: str) -> dict[str, Any]:
    """A nested mapping of a config without its nulls. It is empty if there is none."""
    nested = stored.get(key)
    if isinstance(nested, Mapping):
        return without_nulls(nested)
    return {}


def architecture_of(stored: Mapping[str, Any]) -> str:
    listed = stored.get("architectures")
    if isinstance(listed, list) and listed:
        return str(listed[0])
    return ""


def algorithm_in(stored: Mapping[str, Any]) -> str | None:
    """The algorithm of the draft that has this config. None if the config does not tell.

    The name may be that of an algorithm that we lack, such as `domino`.
    """
    if stored.get("speculators_model_type"):
        return str(stored["speculators_model_type"])
    architecture, own = architecture_of(stored).lower(), section(stored, "dflash_config")
    if own.get("projector_type"):
        return str(own["projector_type"])
    if "selector_rank" in own:
        return "dflash2"
    for name in ("peagle", "eagle3", "dspark", "dflash2", "dflash"):
        if name in architecture:
            return name
    if own:
        return "dflash"
    # EAGLE's own trainer calls its draft a LlamaForCausalLM.
    if "draft_vocab_size" in stored or "eagle_config" in stored:
        return "eagle3"
    text = section(stored, "text_config") or stored
    has_head = text.get("mtp_num_hidden_layers") or text.get("num_nextn_predict_layers")
    if has_head or "backbone_hidden_size" in stored:
        return "mtp"
    return None


def config_of(folder: Path, algorithm: str) -> dict[str, Any]:
    """The config of a draft, unless that says that it is not of this algorithm."""
    stored = read_config(folder)
    stated = algorithm_in(stored) or algorithm
    if stated != algorithm:
        raise StepError(
            "unsupported-draft",
            f"{folder} is no {algorithm} draft: the architectures, projector_type or "
            f"speculators_model_type of its config make it {stated}",
        )
    return stored


def rope_of(keys: Mapping[str, Any], usual_base: float) -> dict[str, Any]:
    """A config's rope as one `rope_parameters`, whichever transformers wrote it."""
    rope = {key: keys[key] for key in BASE_ROPE if key in keys}
    rope |= section(keys, "rope_scaling") | section(keys, "rope_parameters")
    rope = {"rope_type": rope.pop("type", "default"), "rope_theta": usual_base} | rope
    # Qwen2-VL's name for a plain rope with sections.
    if rope["rope_type"] == "mrope":
        rope["rope_type"] = "default"
    return rope


def layer_types_of(keys: Mapping[str, Any]) -> list[str]:
    """The kind of attention of each layer. A `sliding_window` alone turns no window on."""
    if keys.get("layer_types"):
        return list(keys["layer_types"])
    layers = keys.get("num_hidden_layers", 1)
    full = layers
    if keys.get("use_sliding_window") and keys.get("sliding_window"):
        full = 0
        if str(keys.get("model_type")).startswith("qwen"):
            full = min(keys.get("max_window_layers", _QWEN_FULL_LAYERS), layers)
    return [FULL] * full + [SLIDING] * (layers - full)


def drafts_from_anchor(stored: Mapping[str, Any]) -> bool:
    """Whether a block's first slot drafts a token too, as in most DSpark drafts."""
    keys = without_nulls(stored) | section(stored, "dflash_config")
    usual = algorithm_in(stored) == "dspark" and DECODER not in stored
    # The second name is Model-Optimizer's.
    return bool(keys.get("sample_from_anchor", keys.get("shift_label", usual)))


def block_length(stored: Mapping[str, Any]) -> int | None:
    """The tokens that a draft was trained to draft in one block, if it works in blocks."""
    size = (section(stored, "dflash_config") | without_nulls(stored)).get("block_size")
    if not isinstance(size, int) or size < 1:
        return None
    if drafts_from_anchor(stored):
        return size
    return size - 1
