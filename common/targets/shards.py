"""Single tensors from a checkpoint's safetensors files."""

import json
import math

import torch
from safetensors import safe_open
from torch import Tensor

from ..errors import StepError
from .mtp import HEAD_PREFIX
from .target import Target

SINGLE_FILE = "model.safetensors"
INDEX = f"{SINGLE_FILE}.index.json"
_PLAIN_TYPES = (torch.float32, torch.bfloat16, torch.float16)
_SCALED_TYPES = (torch.float8_e4m3fn, torch.int8)
_FP8_BLOCK = 128


class Shards:
    """Opens, and on the Hub fetches, only the files that hold what is asked for."""

    def __init__(self, target: Target) -> None:
        self._target = target
        index = target.file(INDEX)
        if index:
            self.files: dict[str, str] = json.loads(index.read_bytes())["weight_map"]
        elif single := target.file(SINGLE_FILE):
            with safe_open(single, framework="pt") as file:
                self.files = dict.fromkeys(file.keys(), SINGLE_FILE)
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

    @property
    def has_head(self) -> bool:
        return any(name.startswith(HEAD_PREFIX) for name in self.files)

    def head(self) -> dict[str, Tensor]:
        """Its MTP tensors, by name."""
        names = (name for name in self.files if name.startswith(HEAD_PREFIX))
        return {name: self.read(name) for name in names if "_scale" not in name}


def _dequantised(weight: Tensor, scale: Tensor) -> Tensor:
    """weight [rows, columns], with one scale, one a row, or one a block."""
    scale = scale.float() if scale.dim() == 2 else scale.float().reshape(-1, 1)
    for axis, (size, count) in enumerate(zip(weight.shape, scale.shape, strict=True)):
        if count > 1:
            block = _FP8_BLOCK if math.ceil(size / _FP8_BLOCK) == count else size // count
            scale = scale.repeat_interleave(block, axis).narrow(axis, 0, size)
    return (weight.float() * scale).bfloat16()
