"""A draft's weights on disk, in vLLM's native form."""

from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from ..data.tensors import save_tensors
from ..errors import StepError
from ..targets.weights import TargetWeights
from .config import DraftConfig
from .network import Network

WEIGHTS = "model.safetensors"

Model = TypeVar("Model", bound=Network)


def with_vocabulary_map(config: DraftConfig, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """The embedding is left out: the engine then shares the target's."""
    tensors = {name: weight for name, weight in weights.items() if name != "d2t"}
    # With the full vocabulary, vLLM has no parameter to load a map into.
    if config.draft_vocab_size < config.vocab_size:
        offsets = weights["d2t"]
        present = offsets.new_zeros(config.vocab_size, dtype=torch.bool)
        present[torch.arange(len(offsets), device=offsets.device) + offsets] = True
        tensors |= {"d2t": offsets, "t2d": present}
    return tensors


def write_weights(folder: Path, tensors: dict[str, Tensor]) -> None:
    save_tensors(tensors, folder / WEIGHTS)


def read_network(
    folder: Path,
    config: DraftConfig,
    target: TargetWeights,
    build: Callable[[Tensor, dict[str, Tensor]], Model],
) -> Model:
    """Strictly: a missing tensor would stay random, and show only as low acceptance.

    `build` takes the embedding and the stored tensors, whose names it may change in place.
    """
    shape = target.shape
    fits = (config.hidden_size, config.vocab_size) == (shape.hidden_size, shape.vocab_size)
    if not fits or max(config.layers) > shape.layers:
        raise StepError("wrong-input", f"the draft in {folder} is for a target of another shape")
    try:
        tensors = {k.removeprefix("model."): w for k, w in load_file(folder / WEIGHTS).items()}
        tensors.pop("t2d", None)
        model = build(tensors.pop("embed_tokens.weight", target.tensors["embedding"]), tensors)
        if config.draft_vocab_size == config.vocab_size:
            tensors.setdefault("d2t", model.d2t)
        model.load_state_dict(tensors, strict=True)
    except (OSError, SafetensorError, RuntimeError) as error:
        raise StepError("unsupported-draft", f"cannot load {folder / WEIGHTS}: {error}") from None
    return model
