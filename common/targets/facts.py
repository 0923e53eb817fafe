"""Facts about a checkpoint, read from its small files. No heavy import, and no network."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import StepError
from .config import TargetShape, text_config
from .sizes import cache_values, weights_gb

_LARGEST_JSON = 2**26
_DTYPES = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}


@dataclass(frozen=True)
class Facts:
    """None is unknown."""

    type: str | None = None
    layers: int | None = None
    hidden_size: int | None = None
    attention_heads: int | None = None
    kv_heads: int | None = None
    head_size: int | None = None
    vocab_size: int | None = None
    intermediate_size: int | None = None
    max_positions: int | None = None
    format: str | None = None
    gb: float | None = None
    """The size of the weights, as measured or stated."""
    counted_gb: float | None = None
    """The same, roughly, from the shapes."""
    cache_values: int | None = None
    """What the KV cache holds for one more token of a long sequence."""
    has_chat_template: bool | None = None
    ships_code: bool | None = None


def _json(path: Path) -> dict[str, Any]:
    """Empty if the file is absent."""
    if not os.path.isfile(path):
        return {}
    with path.open("rb") as stream:
        value = json.loads(stream.read(_LARGEST_JSON))
    if not isinstance(value, dict):
        raise ValueError(f"{path.name} holds no JSON object")
    return value


def weight_format(config: Mapping[str, Any]) -> str | None:
    text = text_config(config)
    scheme = config.get("quantization_config") or text.get("quantization_config")
    if not scheme:
        stated = (part.get(key) for part in (text, config) for key in ("dtype", "torch_dtype"))
        return _DTYPES.get(next(filter(None, stated), ""))
    method = str(scheme.get("quant_algo") or scheme.get("quant_method") or "").lower()
    group: Mapping[str, Any] = next(iter(scheme.get("config_groups", {}).values()), {})
    weights = group.get("weights") or {}
    bits = weights.get("num_bits") or scheme.get("bits")
    if weights.get("type") == "float" and bits == 4:
        return "mxfp4" if weights.get("group_size") == 32 else "nvfp4"
    if bits:
        return f"{'fp' if weights.get('type') == 'float' else 'int'}{bits}"
    return method or None


def _size_on_disk(folder: Path, complete: bool) -> float | None:
    total = _json(folder / "model.safetensors.index.json").get("metadata", {}).get("total_size")
    if not total and complete:
        # Mistral ships the same weights a second time, as consolidated.safetensors.
        files = [*folder.glob("model*.safetensors")] or [*folder.glob("pytorch_model*.bin")]
        total = sum(file.stat().st_size for file in files)
    return total / 1e9 if total else None


def _has_chat_template(folder: Path, complete: bool) -> bool | None:
    tokenizer = _json(folder / "tokenizer_config.json")
    if tokenizer.get("chat_template") or any(folder.glob("*chat_template*")):
        return True
    # Mistral's tokenizer formats chats in code.
    if tokenizer and complete and not (folder / "tekken.json").exists():
        return False
    return None


def _read(folder: Path, complete: bool) -> Facts:
    config = _json(folder / "config.json")
    scheme = _json(folder / "hf_quant_config.json").get("quantization")
    if scheme:
        config.setdefault("quantization_config", scheme)
    shape, text, stored_as = TargetShape.of(config), text_config(config), weight_format(config)
    return Facts(
        type=str(config.get("model_type") or "") or None,
        layers=shape.layers,
        hidden_size=shape.hidden_size,
        attention_heads=shape.attention_heads,
        kv_heads=int(shape.kv_heads),
        head_size=int(shape.head_size),
        vocab_size=shape.vocab_size,
        intermediate_size=shape.intermediate_size if type(shape.intermediate_size) is int else None,
        max_positions=int(shape.max_positions or 0) or None,
        format=stored_as,
        gb=_size_on_disk(folder, complete),
        counted_gb=weights_gb(text, shape, stored_as),
        cache_values=cache_values(text, shape),
        has_chat_template=_has_chat_template(folder, complete),
        ships_code=bool(config.get("auto_map")),
    )


def read_facts(folder: Path, complete: bool = True) -> Facts:
    """The Hub's cache is not `complete`: a file that it lacks may still be downloaded."""
    try:
        return _read(folder, complete)
    except json.JSONDecodeError as error:
        raise StepError("bad-checkpoint", f"a JSON file in {folder} is broken: {error}") from None
    except (OSError, ValueError, TypeError, AttributeError, ArithmeticError) as error:
        raise StepError("unsupported-model", f"its config is not understood: {error}") from None


def cached_snapshot(hub_id: str, environment: Mapping[str, str]) -> Path | None:
    """The folder in which huggingface_hub keeps a model, if it has its config."""
    caches = environment.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    home = environment.get("HF_HOME") or f"{caches}/huggingface"
    hub = environment.get("HF_HUB_CACHE") or f"{home}/hub"
    repository = Path(hub, "models--" + hub_id.replace("/", "--"))
    try:
        folder = repository / "snapshots" / (repository / "refs" / "main").read_text().strip()
    except (OSError, ValueError):
        return None
    if os.path.isfile(folder / "config.json"):
        return folder
    return None
