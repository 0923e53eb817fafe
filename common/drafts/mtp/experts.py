"""The routed experts of an MTP head. Their routing stays on the device."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..precision import matmul_dtype

_ROLES = ("gate", "up", "down")


def _weights(experts: int, outputs: int, inputs: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(experts, outputs, inputs).uniform_(-1, 1).mul_(inputs**-0.5))


class Experts(nn.Module):
    """`count` gated MLPs of this `width`."""

    def __init__(self, count: int, hidden: int, width: int) -> None:
        super().__init__()
        self.gate_up_proj = _weights(count, 2 * width, hidden)
        self.down_proj = _weights(count, hidden, width)

    def forward(self, x: Tensor, chosen: Tensor) -> Tensor:
        """Run the experts `chosen` [tokens, k] on x [tokens, hidden], giving [tokens, k, hidden].

        The tokens × k inputs are sorted by expert, so that one grouped matmul serves them all.
        """
        dtype = matmul_dtype(x)
        experts, order = chosen.flatten().sort(stable=True)
        every = torch.arange(len(self.down_proj), device=x.device)
        ends = torch.searchsorted(experts, every, right=True, out_int32=True)  # [experts]
        grouped = x.to(dtype).index_select(0, order // chosen.shape[1])  # [tokens × k, hidden]
        gate_up = functional.grouped_mm(grouped, self.gate_up_proj.to(dtype).mT, offs=ends)
        gate, up = gate_up.chunk(2, 1)
        grouped = functional.grouped_mm(
            functional.silu(gate) * up, self.down_proj.to(dtype).mT, offs=ends
        )
        return torch.unflatten(grouped.index_select(0, order.argsort()), 0, chosen.shape)


def stacked(tensors: Mapping[str, Tensor], module: str, count: int) -> dict[str, Tensor]:
    """`tensors` with the `count` experts of `module` as `Experts` holds them."""
    own = dict(tensors)
    if count and f"{module}.gate_up_proj" not in own:
        gate, up, down = (
            torch.stack([own.pop(f"{module}.{n}.{role}_proj.weight") for n in range(count)])
            for role in _ROLES
        )
        own |= {f"{module}.gate_up_proj": torch.cat([gate, up], dim=1), f"{module}.down_proj": down}
    return own


def unstacked(tensors: Mapping[str, Tensor], module: str) -> dict[str, Tensor]:
    """The inverse of `stacked`: three tensors for each expert."""
    own = dict(tensors)
    if f"{module}.gate_up_proj" in own:
        gate, up = own.pop(f"{module}.gate_up_proj").chunk(2, dim=1)
        for role, stack in zip(_ROLES, (gate, up, own.pop(f"{module}.down_proj")), strict=True):
            own |= {f"{module}.{n}.{role}_proj.weight": w.clone() for n, w in enumerate(stack)}
    return own
