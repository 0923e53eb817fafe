"""The few target tensors that a draft needs, straight from the checkpoint's shards."""

import json
import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from safetensors import safe_open
from torch import Tensor

from ..errors import StepError
from .config import TargetShape
from .target import Target
from .tensor_names import tensor_names

_SINGLE_FILE = "model.safetensors"
_PLAIN_TYPES = (torch.float32, torch.bfloat16, torch.float16)
_SCALED_TYPES = (torch.float8_e4m3fn, torch.int8)
_FP8_BLOCK = 128


class _Shards:
    """Opens, and on the Hub fetches, only the files that hold what is asked for."""

    def __init__(self, target: Target) -> None:
        self._target = target
        if index := target.file(f"{_SINGLE_FILE}.index.json"):
            self.files: dict[str, str] = json.loads(index.read_bytes())["weight_map"]
        elif single := target.file(_SINGLE_FILE):
            with safe_open(single, framework="pt") as file:
                self.files = dict.fromkeys(file.keys(), _SINGLE_FILE)
        else:
            raise StepError("model-not-loaded", f"{target.name} has no safetensors weights")

    def _stored(self, name: str) -> Tensor:
        path = self._target.file(self.files[name])
        if path is None:
            raise StepError("model-not-loaded", f"{self._target.name} lacks {self.files[name]}")
        with safe_open(path, framework="pt") as file:
            tensor: Tensor = file.get_tensor(name)
        return tensor

    def read(self, name: str) -> Tensor:
        tensor = self._stored(name)
        if tensor.dtype in _PLAIN_TYPES:
            return tensor
        scales = [scale for scale in (f"{name}_scale", f"{name}_scale_inv") if scale in self.files]
        if tensor.dtype not in _SCALED_TYPES or not scales:
            raise StepError(
                "unsupported-model",
                f"{name} of {self._target.name} is packed ({tensor.dtype}); use its base model",
            )
        return _dequantised(tensor, self._stored(scales[0]))


def _dequantised(weight: Tensor, scale: Tensor) -> Tensor:
    """weight [rows, columns], with one scale, one a row, or one a block."""
    scale = scale.float() if scale.dim() == 2 else scale.float().reshape(-1, 1)
    for axis, (size, count) in enumerate(zip(weight.shape, scale.shape, strict=True)):
        if count > 1:
            block = _FP8_BLOCK if math.ceil(size / _FP8_BLOCK) == count else size // count
            scale = scale.repeat_interleave(block, axis).narrow(axis, 0, size)
    return (weight.float() * scale).bfloat16()


@dataclass(frozen=True)
class TargetWeights:
    """By role: `embedding` and `head` are [vocabulary, hidden], `final_norm` is [hidden].

    The embedding is as stored, without any scale: vLLM's drafts apply none.
    """

    shape: TargetShape
    tensors: dict[str, Tensor]

    @classmethod
    def load(cls, target: Target, roles: Iterable[str]) -> "TargetWeights":
        """A role brings its bias. A final norm may have no weight, and is then left out."""
        shards, roles = _Shards(target), set(roles)
        names = tensor_names(shards.files, target.shape.tied_head)
        if missing := sorted(roles - set(names) - {"final_norm"}):
            raise StepError(
                "unsupported-model", f"found no {missing[0]} among {target.name}'s tensors"
            )
        wanted = {role: name for role, name in names.items() if role.removesuffix("_bias") in roles}
        read = {name: shards.read(name) for name in set(wanted.values())}
        return cls(target.shape, {role: read[name] for role, name in wanted.items()})
