"""Give a twin an MTP head of its family's kind, which transformers' classes leave out."""

import json
import re
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from ...formats.tensors import save_tensors
from ..config import TargetShape
from ..mtp import GLOBAL, HEAD_PREFIX, appended_prefix
from ..shards import SINGLE_FILE


def _layer(tensors: dict[str, Tensor], number: int) -> dict[str, Tensor]:
    """Copies of a layer's tensors, under their names within it."""
    found = (re.match(rf".*\.layers\.{number}\.(.*)", name) for name in tensors)
    return {match[1]: tensors[match.string].clone() for match in found if match}


def _native(tensors: dict[str, Tensor], shape: TargetShape) -> dict[str, Tensor]:
    layer = _layer(tensors, shape.text["layer_types"].index(GLOBAL))
    head = {f"layers.0.{name}": tensor for name, tensor in layer.items()}
    for norm in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"):
        head[f"{norm}.weight"] = torch.rand(shape.hidden_size) / 2
    head["fc.weight"] = torch.randn(shape.hidden_size, 2 * shape.hidden_size) / 50
    return {HEAD_PREFIX + name: tensor for name, tensor in head.items()}


def _appended(tensors: dict[str, Tensor], shape: TargetShape) -> dict[str, Tensor]:
    head = _layer(tensors, shape.layers - 1)
    for norm in ("enorm", "hnorm", "shared_head.norm"):
        head[f"{norm}.weight"] = 1 + torch.rand(shape.hidden_size) / 2
    head["eh_proj.weight"] = torch.randn(shape.hidden_size, 2 * shape.hidden_size) / 50
    embedding = tensors["model.embed_tokens.weight"]
    head["embed_tokens.weight"] = embedding.clone()
    head["shared_head.head.weight"] = tensors.get("lm_head.weight", embedding).clone()
    return {appended_prefix(shape.layers) + name: tensor for name, tensor in head.items()}


def add_head(folder: Path, shape: TargetShape) -> None:
    if not shape.family.holds_its_head or shape.text.get("mtp_num_hidden_layers") == 0:
        return
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / SINGLE_FILE).items()}
    if shape.family.mtp == "native":
        tensors |= _native(tensors, shape)
    else:
        tensors |= _appended(tensors, shape)
        config = json.loads((folder / "config.json").read_bytes())
        (folder / "config.json").write_text(json.dumps(config | {"num_nextn_predict_layers": 1}))
    save_tensors(tensors, folder / SINGLE_FILE)
