"""Export a target's checkpoint with a new MTP head. The source is only read."""

import json
import os
import shutil
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from ..errors import StepError
from ..formats import manifest, seen
from ..formats.tensors import save_tensors
from .quantisation import ACTIVATION_SCALES, PLAIN_TYPES, dequantised, in_fp8
from .shards import INDEX, SINGLE_FILE, Shards
from .target import Target

_HEAD_FILE = "model-mtp.safetensors"
_OTHER_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".gguf", ".index.json")
_ABOUT_THE_SOURCE = ("README.md", manifest.FILE, seen.TRAINED_FILE, seen.FILE)


def _cannot_store(source: Target, reason: str) -> StepError:
    return StepError(
        "quantised-checkpoint", f"{source.name} {reason}: train on the plain checkpoint"
    )


def _fp8_scale_of(source: Target, shards: Shards, name: str) -> str | None:
    """The name of the scale of a head's weight, if that is stored quantised."""
    scales = shards.companions(name)
    dtype = shards.stored(name).dtype
    if dtype in PLAIN_TYPES:
        return None
    if dtype == torch.float8_e4m3fn and set(scales) in ({"weight_scale"}, {"weight_scale_inv"}):
        [scale] = scales.values()
        if shards.stored(scale).dtype in PLAIN_TYPES:
            return scale
    raise _cannot_store(source, f"stores {name} in a format that we cannot write")


def require_storable_head(source: Target) -> None:
    """An engine expects a head in the target's quantisation. We write FP8, for appended heads."""
    if not source.quantisation:
        return
    shards = Shards(source)
    if source.shape.family.mtp != "appended" or not shards.has_head:
        raise _cannot_store(source, "is quantised, and an engine would expect its MTP head so too")
    for name in shards.head_names:
        if name.endswith(".weight"):
            _fp8_scale_of(source, shards, name)


def as_source_stores(
    source: Target, head: dict[str, Tensor]
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """A new head's tensors, each quantised as the old head's is, and the values that they hold."""
    if not source.quantisation:
        return head, head
    require_storable_head(source)
    shards, block = Shards(source), source.quantisation.get("weight_block_size")
    kept = [name for name in shards.head_names if name.rpartition(".")[2] in ACTIVATION_SCALES]
    stored, values = head | {name: shards.stored(name) for name in kept}, dict(head)
    for name, weight in head.items():
        scale_name = _fp8_scale_of(source, shards, name)
        if scale_name:
            old = shards.stored(scale_name)
            stored[name], scale = in_fp8(weight, old.shape, block)
            stored[scale_name] = scale.to(old.dtype)
            values[name] = dequantised(stored[name], {"weight_scale": scale}, block)
    return stored, values


def _link_or_copy(file: Path, to: Path) -> None:
    """Never a symbolic link, which would lead into a cache or a container that may be gone."""
    try:
        os.link(file.resolve(), to)
    except OSError:
        shutil.copyfile(file, to)


def _carry_shard(file: Path, to: Path, old_head: Collection[str]) -> list[str]:
    """Put a shard into the export, and give the names of the tensors that it holds there.

    Engines read whole files, so the tensors of the old head are left out.
    """
    with safe_open(file, framework="pt") as shard:
        names = shard.keys()
        kept = [name for name in names if name not in old_head]
        if kept == names:
            _link_or_copy(file, to)
        elif kept:
            save_tensors({name: shard.get_tensor(name) for name in kept}, to)
    return kept


def write_with_head(
    folder: Path, source: Target, head: dict[str, Tensor], keys: dict[str, Any]
) -> None:
    """Write `source` with another MTP head into `folder`. `keys` are added to its config."""
    require_storable_head(source)
    origin, files, shards = source.folder(), dict.fromkeys(head, _HEAD_FILE), Shards(source)
    old_head = {*shards.head_names, *head}
    for shard in sorted(set(shards.files.values())):
        # transformers would read a file of the plain name alone, and not the index.
        if shard == SINGLE_FILE:
            name = "model-00001.safetensors"
        else:
            name = Path(shard).name
        files |= dict.fromkeys(_carry_shard(origin / shard, folder / name, old_head), name)
    save_tensors(head, folder / _HEAD_FILE)
    for file in filter(Path.is_file, origin.iterdir()):
        is_left = file.name.startswith(".") or file.name.endswith(_OTHER_WEIGHTS)
        if not is_left and file.name not in _ABOUT_THE_SOURCE:
            shutil.copyfile(file, folder / file.name)
    size = sum((folder / name).stat().st_size for name in set(files.values()))
    index = {"metadata": {"total_size": size}, "weight_map": files}
    config = json.loads((origin / "config.json").read_bytes()) | keys
    if source.shape.family.mtp == "native":
        config.get("text_config", config)["mtp_num_hidden_layers"] = 1
    rope = config.get("rope_parameters")
    if rope:
        # A text-only checkpoint has no use for sections, and vLLM 0.32 crashes on them with MTP.
        config["rope_parameters"] = {k: v for k, v in rope.items() if not k.startswith("mrope_")}
    for name, content in ((INDEX, index), ("config.json", config)):
        (folder / name).write_text(json.dumps(content, indent=2) + "\n")
