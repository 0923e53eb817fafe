"""The MTP head of a twin. transformers builds none, so it is a copy of the twin's own layer."""

import re
from pathlib import Path

import torch
from safetensors.torch import load_file

from ..data.tensors import save_tensors
from .config import TargetShape
from .mtp import GLOBAL, HEAD_PREFIX
from .shards import SINGLE_FILE


def add_head(folder: Path, shape: TargetShape) -> None:
    if shape.family.mtp != "native" or shape.text.get("mtp_num_hidden_layers") == 0:
        return
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / SINGLE_FILE).items()}
    in_layer = re.compile(rf".*\.layers\.{shape.text['layer_types'].index(GLOBAL)}\.(.*)")
    head = {f"layers.0.{m[1]}": w.clone() for k, w in tensors.items() if (m := in_layer.match(k))}
    for norm in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"):
        head[f"{norm}.weight"] = torch.rand(shape.hidden_size) / 2
    head["fc.weight"] = torch.randn(shape.hidden_size, 2 * shape.hidden_size) / 50
    tensors |= {HEAD_PREFIX + name: tensor for name, tensor in head.items()}
    save_tensors(tensors, folder / SINGLE_FILE)
