"""Facts about a checkpoint, read from its small files. No heavy import, and no network."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import StepError
from .config import TargetShape
from .recurrent import RecurrentState
from .sizes import cache_values, parameters, weights_gb
from .weight_widths import weight_format

_LARGEST_JSON = 2**26
# Each index with its weights' files. Mistral ships its weights twice, the second time as the last.
_LAYOUTS = (
    ("model.safetensors.index.json", "model*.safetensors"),
    ("pytorch_model.bin.index.json", "pytorch_model*.bin"),
    ("consolidated.safetensors.index.json", "consolidated*.safetensors"),
)


@dataclass(frozen=True)
class Facts:
    """What the dry run knows of a model. None means that a fact is not known."""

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
    """The size of the weights, as counted from the config."""
    cache_values: int | None = None
    """The values that the KV cache gains with one more token of a long sequence."""
    recurrent: RecurrentState | None = None
    has_chat_template: bool | None = None
    ships_code: bool | None = None


def _json(path: Path) -> dict[str, Any]:
    """The object in a JSON file. It is empty if the file is absent."""
    if not os.path.isfile(path):
        return {}
    with path.open("rb") as stream:
        value = json.loads(stream.read(_LARGEST_JSON))
    if not isinstance(value, dict):
        raise ValueError(f"{path.name} holds no JSON object")
    return value


def _was_left_at_16_bits(gb: float, config: Mapping[str, Any], shape: TargetShape) -> bool:
    """Whether a quantised checkpoint's index gives its size before quantisation.

    DeepSeek-V3's does: it says 1,369 GB, and the files hold 689.
    """
    counts, counted = parameters(config, shape), weights_gb(config, shape)
    if not (counts and counted):
        return False
    in_16_bits = 2 * sum(counts.values()) / 1e9
    return gb > 1.5 * counted and 0.9 < gb / in_16_bits < 1.1


def _size_on_disk(
    folder: Path, complete: bool, config: Mapping[str, Any], shape: TargetShape
) -> float | None:
    """In GB, by the weights' index, or else by their files."""
    for index_name, pattern in _LAYOUTS:
        index = _json(folder / index_name)
        indexed_gb = float((index.get("metadata") or {}).get("total_size") or 0) / 1e9
        if indexed_gb > 0 and not _was_left_at_16_bits(indexed_gb, config, shape):
            return indexed_gb
        files = [folder / name for name in set(index.get("weight_map", {}).values())]
        if complete and not index:
            files = list(folder.glob(pattern))
        if files and all(file.is_file() for file in files):
            return sum(file.stat().st_size for file in files) / 1e9 or None
    return None


def _has_chat_template(folder: Path, complete: bool) -> bool | None:
    tokenizer = _json(folder / "tokenizer_config.json")
    if tokenizer.get("chat_template") or any(folder.glob("*chat_template*")):
        return True
    # Mistral's tokenizer formats chats in code.
    if tokenizer and complete and not (folder / "tekken.json").exists():
        return False
    return None


def stored_template(folder: Path) -> str | None:
    """The checkpoint's chat template, if it has a single one that can be read."""
    with suppress(OSError, ValueError):
        if (folder / "chat_template.jinja").is_file():
            return (folder / "chat_template.jinja").read_text("utf-8")
        template = _json(folder / "tokenizer_config.json").get("chat_template")
        if isinstance(template, str):
            return template
    return None


def _read(folder: Path, complete: bool) -> Facts:
    config = _json(folder / "config.json")
    scheme = _json(folder / "hf_quant_config.json").get("quantization")
    if scheme and not config.get("quantization_config"):
        config["quantization_config"] = scheme
    shape = TargetShape.of(config)
    intermediate_size = None
    if type(shape.intermediate_size) is int:
        intermediate_size = shape.intermediate_size
    return Facts(
        type=str(config.get("model_type") or "") or None,
        layers=shape.layers,
        hidden_size=shape.hidden_size,
        attention_heads=shape.attention_heads,
        kv_heads=int(shape.kv_heads),
        head_size=int(shape.head_size),
        vocab_size=shape.vocab_size,
        intermediate_size=intermediate_size,
        max_positions=int(shape.max_positions or 0) or None,
        format=weight_format(config),
        gb=_size_on_disk(folder, complete, config, shape),
        counted_gb=weights_gb(config, shape),
        cache_values=cache_values(shape),
        recurrent=RecurrentState.of(shape),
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


def cached_snapshot(
    hub_id: str, environment: Mapping[str, str], config_name: str = "config.json"
) -> Path | None:
    """The folder in which huggingface_hub keeps a model, if it has its config."""
    caches = environment.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    home = environment.get("HF_HOME") or f"{caches}/huggingface"
    hub = environment.get("HF_HUB_CACHE") or f"{home}/hub"
    repository = Path(hub, "models--" + hub_id.replace("/", "--"))
    try:
        folder = repository / "snapshots" / (repository / "refs" / "main").read_text().strip()
    except (OSError, ValueError):
        return None
    if os.path.isfile(folder / config_name):
        return folder
    return None
