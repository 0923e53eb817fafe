"""A mixture of experts whose routing stays on the device."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from ...network import Mlp, linear
from ...precision import matmul_dtype
from .config import NativeConfig


def _weights(experts: int, outputs: int, inputs: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(experts, outputs, inputs).uniform_(-1, 1).mul_(inputs**-0.5))


class _Experts(nn.Module):
    def __init__(self, config: NativeConfig) -> None:
        super().__init__()
        self.gate_up_proj = _weights(config.experts, 2 * config.expert_size, config.hidden_size)
        self.down_proj = _weights(config.experts, config.hidden_size, config.expert_size)

    def forward(self, x: Tensor, chosen: Tensor) -> Tensor:
        """x [tokens, hidden], chosen [tokens, k] -> [tokens, k, hidden]."""
        dtype, (experts, order) = matmul_dtype(x), chosen.flatten().sort(stable=True)
        every = torch.arange(len(self.down_proj), device=x.device)
        ends = torch.searchsorted(experts, every, right=True, out_int32=True)
        rows = x.to(dtype).index_select(0, order // chosen.shape[1])
        gate, up = functional.grouped_mm(rows, self.gate_up_proj.to(dtype).mT, offs=ends).chunk(
            2, 1
        )
        rows = functional.grouped_mm(
            functional.silu(gate) * up, self.down_proj.to(dtype).mT, offs=ends
        )
        return torch.unflatten(rows.index_select(0, order.argsort()), 0, chosen.shape)


class Mixture(nn.Module):
    def __init__(self, config: NativeConfig) -> None:
        super().__init__()
        self._per_token = config.experts_per_token
        self.gate = linear(config.hidden_size, config.experts)
        self.experts = _Experts(config)
        self.shared_expert = Mlp(config.hidden_size, config.intermediate_size)
        self.shared_expert_gate = linear(config.hidden_size, 1)

    def forward(self, x: Tensor) -> Tensor:
        rows = x.flatten(0, -2)
        scores, chosen = self.gate(rows).float().topk(self._per_token)
        routed: Tensor = (self.experts(rows, chosen) * scores.softmax(-1)[..., None]).sum(1)
        shared: Tensor = self.shared_expert(x) * self.shared_expert_gate(x).sigmoid()
        return shared + routed.view_as(x).to(x.dtype)
