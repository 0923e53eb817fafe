"""Single tensors from a checkpoint's safetensors files, with any quantisation undone."""

import json
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import safe_open
from torch import Tensor

from ..errors import StepError
from .mtp import LENT_TO_HEAD, head_prefix
from .quantisation import ACTIVATION_SCALES, PLAIN_TYPES, dequantised, refusal

SINGLE_FILE = "model.safetensors"
INDEX = f"{SINGLE_FILE}.index.json"
# GPTQ, AWQ and compressed-tensors store a weight under one of these, in place of `weight`.
_PACKED_ENDINGS = ("qweight", "weight_packed")


class Checkpoint(Protocol):
    """What `Shards` needs of a target."""

    @property
    def name(self) -> str: ...

    @property
    def quantisation(self) -> dict[str, Any]: ...

    def file(self, name: str) -> Path | None: ...


class Shards:
    """A checkpoint's tensors. Only the files that hold what is asked for are opened or fetched."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        index = checkpoint.file(INDEX)
        if index:
            self.files: dict[str, str] = json.loads(index.read_bytes())["weight_map"]
            return
        single = checkpoint.file(SINGLE_FILE)
        if not single:
            raise StepError("model-not-loaded", f"{checkpoint.name} has no safetensors weights")
        with safe_open(single, framework="pt") as file:
            self.files = dict.fromkeys(file.keys(), SINGLE_FILE)

    def _open(self, file: str) -> Any:
        path = self._checkpoint.file(file)
        if path is None:
            raise StepError("model-not-loaded", f"{self._checkpoint.name} lacks {file}")
        return safe_open(path, framework="pt")

    def stored(self, name: str) -> Tensor:
        """A tensor as it lies in its file, even if that is quantised."""
        with self._open(self.files[name]) as file:
            tensor: Tensor = file.get_tensor(name)
        return tensor

    @cached_property
    def _endings_by_module(self) -> dict[str, list[str]]:
        endings = defaultdict(list)
        for name in self.files:
            module, _, ending = name.rpartition(".")
            endings[module].append(ending)
        return endings

    @cached_property
    def names(self) -> set[str]:
        """The tensors' names. A packed weight also has the name that it would have unpacked."""
        packed = (name.rpartition(".") for name in self.files if name.endswith(_PACKED_ENDINGS))
        return {*self.files, *(f"{module}.weight" for module, _, _ in packed)}

    def companions(self, name: str) -> dict[str, str]:
        """The names of the tensors that tell what a quantised weight means, by their endings.

        Stacked experts have names such as `up_proj` and `up_proj_scale`, and the ending of the
        latter counts as `weight_scale`.
        """
        module, _, own = name.rpartition(".")
        endings = set(self._endings_by_module[module]) - {own, "bias"}
        if own == "weight":
            found = {ending: ending for ending in endings}
        else:
            longer = [ending for ending in endings if ending.startswith(f"{own}_")]
            found = {"weight" + ending.removeprefix(own): ending for ending in longer}
        return {
            usual: f"{module}.{ending}"
            for usual, ending in found.items()
            if usual not in ACTIVATION_SCALES
        }

    def stored_types(self) -> dict[str, str]:
        """The type of each tensor as safetensors names it, such as `BF16`. It opens every file."""
        types: dict[str, str] = {}
        for shard in sorted(set(self.files.values())):
            with self._open(shard) as file:
                names = file.keys()
                types |= {name: file.get_slice(name).get_dtype() for name in names}
        return types

    def _restored(self, name: str, dtype: torch.dtype) -> tuple[Tensor, Iterable[str]]:
        """A tensor's values, and the names of the companions that were applied to get them."""
        if name not in self.files or name.endswith(_PACKED_ENDINGS):
            reason = f"{name} is packed in a format that we do not unpack"
            raise refusal(self._checkpoint.name, reason)
        tensor = self.stored(name)
        if tensor.dtype in PLAIN_TYPES:
            return tensor, []
        names = self.companions(name)
        companions = {ending: self.stored(full) for ending, full in names.items()}
        block = self._checkpoint.quantisation.get("weight_block_size")
        try:
            return dequantised(tensor, companions, block).to(dtype), names.values()
        except ValueError as error:
            raise refusal(self._checkpoint.name, f"{name} {error}") from None

    def read(self, name: str) -> Tensor:
        """A tensor as it is stored, or in bf16 if it is stored quantised."""
        return self._restored(name, torch.bfloat16)[0]

    def read_all(self, names: Iterable[str], dtype: torch.dtype) -> dict[str, Tensor]:
        """These tensors without their scales. Those that are stored quantised come in `dtype`."""
        tensors: dict[str, Tensor] = {}
        applied: set[str] = set()
        # In this order, a weight comes before its companions.
        for name in sorted(names, key=lambda name: (not name.endswith(".weight"), name)):
            if name not in applied and name.rpartition(".")[2] not in ACTIVATION_SCALES:
                tensors[name], companions = self._restored(name, dtype)
                applied.update(companions)
        return tensors

    @cached_property
    def head_names(self) -> list[str]:
        """Those of the tensors that only the checkpoint's own MTP head has."""
        prefix = head_prefix(self.files)
        lent = [prefix + name for name in LENT_TO_HEAD]
        return [name for name in self.files if name.startswith(prefix) and name not in lent]

    @property
    def has_head(self) -> bool:
        return bool(self.head_names)

    def head(self) -> dict[str, Tensor]:
        """Those tensors, by name."""
        return self.read_all(self.head_names, torch.bfloat16)
