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


class Mixture(nn.Module):
    """The top-k routed experts, weighted by the softmax of their scores, plus a shared expert."""

    def __init__(self, config: NativeConfig) -> None:
        super().__init__()
        self._per_token = config.experts_per_token
        self.gate = linear(config.hidden_size, config.experts)
        self.experts = _Experts(config)
        self.shared_expert = Mlp(config.hidden_size, config.intermediate_size)
        self.shared_expert_gate = linear(config.hidden_size, 1)

    def forward(self, x: Tensor) -> Tensor:
        tokens = x.flatten(0, -2)
        scores, chosen = self.gate(tokens).float().topk(self._per_token)
        routed: Tensor = (self.experts(tokens, chosen) * scores.softmax(-1)[..., None]).sum(1)
        shared: Tensor = self.shared_expert(x) * self.shared_expert_gate(x).sigmoid()
        return shared + routed.view_as(x).to(x.dtype)
