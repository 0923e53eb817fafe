"""The target's keys and values, derived from a layer's input by that layer's own weights."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from ....targets.mtp import KV_TENSORS, Attention, kv_role
from ....targets.weights import TargetWeights
from ...rotary import Rotary


class TargetKv(nn.Module):
    """The key and value projections of one target layer. They are frozen, and in no checkpoint."""

    input_layernorm: Tensor
    k_proj: Tensor
    k_norm: Tensor
    v_proj: Tensor | None

    def __init__(self, source: Attention, target: TargetWeights) -> None:
        super().__init__()
        self.source, self._eps = source, target.shape.norm_eps
        self.rotary = Rotary(source.rope, source.head_size, target.shape.max_positions or 8192)
        self.follow(target)

    def follow(self, target: TargetWeights) -> None:
        for name in KV_TENSORS:
            tensor = target.tensors.get(kv_role(self.source.kind, name))
            self.register_buffer(name, tensor, persistent=False)

    def _norm(self, x: Tensor, weight: Tensor | None = None) -> Tensor:
        if weight is not None:
            weight = weight.float()
        return functional.rms_norm(x.float(), x.shape[-1:], weight, self._eps).to(x.dtype)

    def _heads(self, x: Tensor, weight: Tensor) -> Tensor:
        projected = functional.linear(x, weight.to(x.dtype))
        return torch.unflatten(projected, -1, (-1, self.source.head_size)).transpose(-3, -2)

    def forward(self, state: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """state [..., tokens, hidden] -> each [..., KV heads, tokens, size]."""
        normed = self._norm(state, self.input_layernorm)
        keys = self._heads(normed, self.k_proj)
        # The global layers of the larger models have one projection for both.
        values = keys
        if self.v_proj is not None:
            values = self._heads(normed, self.v_proj)
        return self.rotary(self._norm(keys, self.k_norm), positions), self._norm(values)
