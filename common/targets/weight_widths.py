"""The format of a checkpoint's weights, and the bytes that a weight takes in each of its parts.

A quantised checkpoint seldom has one format: it lists modules that it leaves in 16 bits, or gives
a format for each module.
"""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, Literal

from .config import text_config

Part = Literal["mixers", "mlps", "shared_experts", "experts", "head", "unquantised"]
"""`mixers` are attention and recurrent blocks. `unquantised` are embeddings and encoders."""

_DTYPES = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}
# Bytes for a weight, with its share of its block's scale. The first pattern that matches counts.
_WIDTHS = (
    ("mxfp4|^fp4$", 4.25 / 8),
    ("fp4|int4|w4|nf4", 4.5 / 8),
    ("fp8|int8|w8", 1.0),
    ("int2", 2.5 / 8),
    ("int3", 3.5 / 8),
    ("f(p|loat)?16", 2.0),
    ("fp32", 4.0),
)
# The part that a module's name belongs to. Norms, routers and the like are too small to count.
_PARTS: tuple[tuple[str, Part | None], ...] = (
    (r"norm|router|indexer|conv|bias|[._]gate\W*$|proj_[ab]a?\W*$|mtp|vis|audio|embed", None),
    ("shared", "shared_experts"),
    ("experts|moe", "experts"),
    ("attn|attention|mamba|mixer.(in|out|[qkvo])_proj", "mixers"),
    ("mlp|ffn|feed_forward|mixer", "mlps"),
    ("head", "head"),
)
_UNQUANTISED_LISTS = (
    "ignore",
    "exclude_modules",
    "modules_to_not_convert",
    "ignored_layers",
    "llm_int8_skip_modules",
    "exclude",
)


def _scheme(config: Mapping[str, Any]) -> Mapping[str, Any]:
    return config.get("quantization_config") or text_config(config).get("quantization_config") or {}


def weight_format(config: Mapping[str, Any]) -> str | None:
    """The format's usual name, such as `bf16`, `fp8` or `nvfp4`. None if the config has none."""
    text, scheme = text_config(config), _scheme(config)
    if not scheme:
        stated = (part.get(key) for part in (text, config) for key in ("dtype", "torch_dtype"))
        return _DTYPES.get(next(filter(None, stated), ""))
    group: Mapping[str, Any] = next(iter((scheme.get("config_groups") or {}).values()), {})
    weights = group.get("weights") or {}
    bits = weights.get("num_bits") or scheme.get("bits")
    if not bits:
        return str(scheme.get("quant_algo") or scheme.get("quant_method") or "").lower() or None
    if weights.get("type") != "float":
        return f"int{bits}"
    if bits != 4:
        return f"fp{bits}"
    if weights.get("group_size") == 32:
        return "mxfp4"
    return "nvfp4"


def bytes_per_weight(format_name: str) -> float | None:
    """None for a format that is not known."""
    for pattern, width in _WIDTHS:
        if re.search(pattern, format_name.lower()):
            return width
    return None


def _main_width(config: Mapping[str, Any]) -> float | None:
    """The width of the modules that the config does not list."""
    scheme = _scheme(config)
    if scheme.get("quant_algo") == "MIXED_PRECISION":
        return bytes_per_weight(str(scheme.get("quant_method"))) or 2.0
    if scheme.get("load_in_4bit"):
        return bytes_per_weight("nf4")
    if scheme.get("load_in_8bit"):
        return bytes_per_weight("int8")
    return bytes_per_weight(weight_format(config) or "bf16")


def _part_of(module: str) -> Part | None:
    for pattern, part in _PARTS:
        if re.search(pattern, module):
            return part
    return None


def _listed_widths(scheme: Mapping[str, Any]) -> dict[Part, dict[str | None, float]]:
    """By part and layer id, the widths of the listed modules. The id None is every layer."""
    formats = {str(name): "bf16" for key in _UNQUANTISED_LISTS for name in scheme.get(key) or ()}
    for name, own in (scheme.get("quantized_layers") or {}).items():
        # Thousands of names may differ only in the expert.
        formats[re.sub(r"experts\.\d+.*", "experts", name)] = str(own.get("quant_algo"))
    widths: dict[Part, dict[str | None, float]] = defaultdict(dict)
    for name, format_name in formats.items():
        part, width = _part_of(name), bytes_per_weight(format_name)
        if part and width:
            layer = re.search(r"layers\.(\d+)", name)
            widths[part][layer and layer[1]] = width
    return widths


def part_widths(config: Mapping[str, Any], layers: Mapping[Part, int]) -> dict[Part, float] | None:
    """The mean bytes per weight of each part, which that many `layers` have.

    None if the checkpoint's format is not known.
    """
    main = _main_width(config)
    if main is None:
        return None
    plain = max(main, 2.0)
    defaults: dict[Part, float] = dict.fromkeys(layers, main)
    defaults |= {"head": plain, "unquantised": plain}
    expert_format = text_config(config).get("expert_dtype")
    if expert_format:
        defaults["experts"] = bytes_per_weight(str(expert_format)) or main
    widths = dict(defaults)
    for part, listed in _listed_widths(_scheme(config)).items():
        if None in listed:
            widths[part] = listed[None]
        else:
            unlisted = max(layers[part] - len(listed), 0)
            total = sum(listed.values()) + unlisted * defaults[part]
            widths[part] = total / (len(listed) + unlisted)
    return widths
