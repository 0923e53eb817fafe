"""Open a LoRA adapter in a job, and add it to the weights that transformers or training holds."""

import pickle
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from ..errors import StepError
from .adapter import (
    EMBEDDING,
    HEAD,
    MERGE_IT,
    PICKLED_WEIGHTS,
    WEIGHTS,
    Adapter,
    place_of,
)
from .download import download_adapter
from .quantisation import PLAIN_TYPES


def _folder_of(name: str) -> Path:
    if Path(name).is_dir():
        return Path(name).absolute()
    if name.startswith(("/", ".", "~")) or Path(name).exists():
        raise StepError("missing-input", f"the adapter {name} is no folder")
    return download_adapter(name)


def _tensors(adapter: Adapter) -> dict[str, Tensor]:
    if (adapter.folder / WEIGHTS).exists():
        return load_file(adapter.folder / WEIGHTS)
    file = adapter.folder / PICKLED_WEIGHTS
    try:
        return dict(torch.load(file, map_location="cpu", weights_only=True))
    except (OSError, EOFError, RuntimeError, TypeError, pickle.UnpicklingError) as error:
        raise StepError("wrong-input", f"cannot read {file}: {error!s:.200}") from None


def open_adapter(name: str) -> Adapter:
    """The adapter in a folder, or on the Hub."""
    adapter = Adapter.read(name, _folder_of(name))
    if adapter.shapes:
        return adapter
    return replace(adapter, shapes={key: each.shape for key, each in _tensors(adapter).items()})


class LowRankUpdates:
    """An adapter's changes to the weights, by their places in the text model."""

    def __init__(self, adapter: Adapter) -> None:
        self._adapter, self._tensors = adapter, _tensors(adapter)
        self.modules = {str(place_of(module)): module for module in adapter.modules}

    @property
    def are_zero(self) -> bool:
        """As they are before training."""
        pairs = self._adapter.modules.values()
        return not any(self._tensors[a].any() and self._tensors[b].any() for a, b in pairs)

    def added_to(self, weight: Tensor, place: str, is_transposed: bool = False) -> Tensor:
        """weight [outputs, inputs] + scale * B [outputs, rank] @ A [rank, inputs], in fp32.

        The result has the type of `weight`. An embedding `is_transposed`.
        """
        module = self.modules[place]
        a, b = (self._tensors[name].to(weight.device) for name in self._adapter.modules[module])
        if is_transposed:
            a, b = b.T, a.T
        if (len(b), a.shape[1]) != weight.shape or b.shape[1] != len(a):
            raise StepError(
                "wrong-input",
                f"the adapter {self._adapter.name} does not fit the model: its {module} has the "
                f"factors {list(b.shape)} and {list(a.shape)}, for a weight {list(weight.shape)}",
            )
        scale = self._adapter.scale(module)
        return torch.addmm(weight.float(), b.float(), a.float(), alpha=scale).to(weight.dtype)


@torch.no_grad()
def merge_into(model: Any, adapter: Adapter) -> None:
    """Make `model` compute what a server computes with the adapter."""
    updates = LowRankUpdates(adapter)
    found = {place_of(name): module for name, module in model.named_modules()}
    found |= {HEAD: model.get_output_embeddings(), EMBEDDING: model.get_input_embeddings()}
    for place, name in updates.modules.items():
        module = found.get(place)
        weight = getattr(module, "weight", None)
        if module is None:
            said = f"the adapter {adapter.name} changes {name}, which {type(model).__name__} lacks"
            raise StepError("wrong-input", said)
        if weight is None or weight.dtype not in PLAIN_TYPES or weight.is_meta:
            raise StepError(
                "not-supported",
                f"transformers holds {name} quantised or offloaded, so the adapter {adapter.name} "
                f"cannot be added to it. Use vLLM or the plain checkpoint, or {MERGE_IT}",
            )
        is_transposed = isinstance(module, nn.Embedding) or type(module).__name__ == "Conv1D"
        # A new parameter, since a head that is tied to the embedding must not change with it.
        module.weight = nn.Parameter(updates.added_to(weight, place, is_transposed))
