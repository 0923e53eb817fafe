"""States in eight bits, with a scale for each block of a token's channels.

A few channels, and the whole first token, are far larger than the rest, so coarser scales fail.
"""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from .names import INT8_BLOCK

SCALE = ".scale"


def quantised(states: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Each [tokens, hidden] -> int8 under its name, and bf16 [tokens, blocks] as `NAME.scale`."""
    stored: dict[str, Tensor] = {}
    for name, state in states.items():
        blocks = state.float().unflatten(-1, (-1, math.gcd(state.shape[-1], INT8_BLOCK)))
        scale = (blocks.abs().amax(-1) / 127).clamp(min=1e-30).bfloat16()
        steps = (blocks / scale[..., None]).round().clamp(-127, 127)
        stored |= {name: steps.to(torch.int8).flatten(-2), name + SCALE: scale}
    return stored


def restored(tensors: Mapping[str, Tensor], dtype: torch.dtype) -> dict[str, Tensor]:
    """Tensors that have no scale pass through."""
    plain = {name: tensor for name, tensor in tensors.items() if not name.endswith(SCALE)}
    for name, steps in plain.items():
        if (scale := tensors.get(name + SCALE)) is not None:
            blocks = torch.unflatten(steps, -1, (scale.shape[-1], -1))
            plain[name] = (blocks * scale.to(dtype)[..., None]).flatten(-2)
    return plain
