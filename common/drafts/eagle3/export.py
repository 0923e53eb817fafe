"""EAGLE3 drafts on disk."""

from pathlib import Path

import torch
from torch import Tensor

from ...targets.weights import TargetWeights
from ..config import write_config
from ..files import read_network, with_vocabulary_map, write_weights
from .config import Eagle3Config
from .model import Eagle3Model


def stored_tensors(config: Eagle3Config, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    named = {name.replace("midlayer.", "layers.0."): weight for name, weight in weights.items()}
    return with_vocabulary_map(config, named)


def write_draft(
    folder: Path, config: Eagle3Config, weights: dict[str, Tensor], dtype: torch.dtype
) -> None:
    write_weights(folder, stored_tensors(config, weights))
    write_config(folder, config.native_keys(str(dtype).removeprefix("torch.")))


def read_draft(folder: Path, target: TargetWeights) -> Eagle3Model:
    config = Eagle3Config.read(folder, target.shape.layers)

    def build(embedding: Tensor, tensors: dict[str, Tensor]) -> Eagle3Model:
        for name in list(tensors):
            tensors[name.replace("layers.0.", "midlayer.")] = tensors.pop(name)
        return Eagle3Model(config, embedding)

    return read_network(folder, config, target, build)
