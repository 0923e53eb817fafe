"""Export a target's checkpoint with a new MTP head. The source is only read."""

import json
import os
import shutil
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import Tensor

from ..errors import StepError
from ..formats import manifest, seen
from ..formats.tensors import save_tensors
from .mtp import HEAD_PREFIX
from .shards import INDEX, SINGLE_FILE, Shards
from .target import Target

_HEAD_FILE = "model-mtp.safetensors"
_OTHER_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".gguf", ".index.json")
_ABOUT_THE_SOURCE = ("README.md", manifest.FILE, seen.TRAINED_FILE, seen.FILE)


def require_plain_weights(source: Target) -> None:
    if source.quantisation:
        said = f"{source.name} is quantised, and an engine would expect its MTP head to be so too"
        raise StepError("quantised-checkpoint", f"{said}: train on the plain checkpoint")


def _link_or_copy(file: Path, to: Path) -> None:
    """Never a symbolic link, which would lead into a cache or a container that may be gone."""
    try:
        os.link(file.resolve(), to)
    except OSError:
        shutil.copyfile(file, to)


def _carry_shard(file: Path, to: Path) -> list[str]:
    """Put a shard into the export, and give the names of the tensors that it holds there.

    Engines read whole files, so the tensors of the old head are left out.
    """
    with safe_open(file, framework="pt") as shard:
        names = shard.keys()
        kept = [name for name in names if not name.startswith(HEAD_PREFIX)]
        if kept == names:
            _link_or_copy(file, to)
        elif kept:
            save_tensors({name: shard.get_tensor(name) for name in kept}, to)
    return kept


def write_with_head(
    folder: Path, source: Target, head: dict[str, Tensor], keys: dict[str, Any]
) -> None:
    """Write `source` with another MTP head into `folder`. `keys` are added to its config."""
    require_plain_weights(source)
    origin, files = source.folder(), dict.fromkeys(head, _HEAD_FILE)
    for shard in sorted(set(Shards(source).files.values())):
        # transformers would read a file of the plain name alone, and not the index.
        if shard == SINGLE_FILE:
            name = "model-00001.safetensors"
        else:
            name = Path(shard).name
        files |= dict.fromkeys(_carry_shard(origin / shard, folder / name), name)
    save_tensors(head, folder / _HEAD_FILE)
    for file in filter(Path.is_file, origin.iterdir()):
        is_left = file.name.startswith(".") or file.name.endswith(_OTHER_WEIGHTS)
        if not is_left and file.name not in _ABOUT_THE_SOURCE:
            shutil.copyfile(file, folder / file.name)
    size = sum((folder / name).stat().st_size for name in set(files.values()))
    index = {"metadata": {"total_size": size}, "weight_map": files}
    config = json.loads((origin / "config.json").read_bytes()) | keys
    config.get("text_config", config)["mtp_num_hidden_layers"] = 1
    rope = config.get("rope_parameters")
    if rope:
        # A text-only checkpoint has no use for sections, and vLLM 0.32 crashes on them with MTP.
        config["rope_parameters"] = {k: v for k, v in rope.items() if not k.startswith("mrope_")}
    for name, content in ((INDEX, index), ("config.json", config)):
        (folder / name).write_text(json.dumps(content, indent=2) + "\n")
