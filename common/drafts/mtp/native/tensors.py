"""A head's tensors as checkpoints store them: under `mtp.`, with experts stacked or one by one."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ....targets.mtp import HEAD_PREFIX

_EXPERTS = "layers.0.mlp.experts"
_GATE_UP, _DOWN = f"{_EXPERTS}.gate_up_proj", f"{_EXPERTS}.down_proj"
_ROLES = ("gate", "up", "down")


def has_stacked_experts(stored: Mapping[str, Tensor]) -> bool:
    return HEAD_PREFIX + _GATE_UP in stored


def from_stored(stored: Mapping[str, Tensor], experts: int) -> dict[str, Tensor]:
    own = {k.removeprefix(HEAD_PREFIX): w for k, w in stored.items() if k.startswith(HEAD_PREFIX)}
    if experts and _GATE_UP not in own:
        gate, up, down = (
            torch.stack([own.pop(f"{_EXPERTS}.{n}.{role}_proj.weight") for n in range(experts)])
            for role in _ROLES
        )
        own |= {_GATE_UP: torch.cat([gate, up], dim=1), _DOWN: down}
    return own


def to_stored(weights: Mapping[str, Tensor], stacked: bool) -> dict[str, Tensor]:
    own = dict(weights)
    if _GATE_UP in own and not stacked:
        stacks = (*own.pop(_GATE_UP).chunk(2, dim=1), own.pop(_DOWN))
        for role, stack in zip(_ROLES, stacks, strict=True):
            own |= {f"{_EXPERTS}.{n}.{role}_proj.weight": w.clone() for n, w in enumerate(stack)}
    return {HEAD_PREFIX + name: weight for name, weight in own.items()}
