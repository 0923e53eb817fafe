"""EAGLE3 drafts on disk, in vLLM's native form."""

from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from ...errors import StepError
from ...targets.weights import TargetWeights
from .config import Eagle3Config
from .model import Eagle3Model

_WEIGHTS = "model.safetensors"


def write_draft(
    folder: Path, config: Eagle3Config, weights: dict[str, Tensor], dtype: torch.dtype
) -> None:
    """The embedding is left out: the engine then shares the target's."""
    tensors = {
        name.replace("midlayer.", "layers.0."): tensor.to(dtype).contiguous()
        for name, tensor in weights.items()
        if name != "d2t"
    }
    # With the full vocabulary, vLLM has no parameter to load a map into.
    if config.draft_vocab_size < config.vocab_size:
        offsets = weights["d2t"]
        present = torch.zeros(config.vocab_size, dtype=torch.bool)
        present[torch.arange(len(offsets)) + offsets] = True
        tensors |= {"d2t": offsets, "t2d": present}
    save_file(tensors, folder / _WEIGHTS, metadata={"format": "pt"})
    config.write(folder, str(dtype).removeprefix("torch."))


def read_draft(folder: Path, target: TargetWeights) -> Eagle3Model:
    """Strictly: a missing tensor would stay random, and show only as low acceptance."""
    config, shape = Eagle3Config.read(folder, target.shape.layers), target.shape
    fits = (config.hidden_size, config.vocab_size) == (shape.hidden_size, shape.vocab_size)
    if not fits or max(config.eagle_aux_hidden_state_layer_ids) > shape.layers:
        raise StepError("wrong-input", f"the draft in {folder} is for a target of another shape")
    try:
        stored = load_file(folder / _WEIGHTS)
        tensors = {
            name.removeprefix("model.").replace("layers.0.", "midlayer."): tensor
            for name, tensor in stored.items()
        }
        tensors.pop("t2d", None)
        model = Eagle3Model(config, tensors.pop("embed_tokens.weight", target.tensors["embedding"]))
        if config.draft_vocab_size == config.vocab_size:
            tensors.setdefault("d2t", model.d2t)
        model.load_state_dict(tensors, strict=True)
    except (OSError, SafetensorError, RuntimeError) as error:
        raise StepError("unsupported-draft", f"cannot load {folder / _WEIGHTS}: {error}") from None
    return model
