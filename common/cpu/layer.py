"""A Llama decoder layer for a CPU in fp32, in few operators.

With packed weights, a small model would spend as long in the dispatch of small operators as in its
matmuls. So this layer joins the projections that share an input, applies rope as one complex
product, and writes keys and values straight into the cache. Targets and EAGLE3 drafts both use it.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from .weights import Matmul, packed

# Up to so many new tokens, the heads that share keys attend as the rows of one head. Each key is
# then read once, and the products have enough rows for the fast kernels.
_FEW_TOKENS = 8


class RmsNorm:
    """x / sqrt(mean(x²) + eps) · gain, computed as x / hypot(|x|, sqrt(n·eps)) · sqrt(n)·gain."""

    def __init__(self, gain: Tensor, eps: float) -> None:
        size = gain.shape[-1]
        self._gain = gain.detach() * size**0.5
        self._floor = torch.tensor([(size * eps) ** 0.5])

    def __call__(self, x: Tensor) -> Tensor:
        length = torch.linalg.vector_norm(x, 2, -1, True).hypot_(self._floor)
        return torch.mul(x, self._gain).div_(length)


def rotation(cos: Tensor, sin: Tensor, head_size: int) -> Tensor:
    """cos, sin [batch, tokens, rotated pairs] -> complex [batch, tokens, 1, head size / 2].

    Where rope leaves some channels alone, their factor is 1.
    """
    rotations = torch.complex(cos, sin)
    if 2 * rotations.shape[-1] < head_size:
        rotations = functional.pad(rotations, (0, head_size // 2 - rotations.shape[-1]), value=1)
    return rotations.unsqueeze(-2)


def _paired_channels(head_size: int, rotated_pairs: int) -> Tensor:
    """An order of a head's channels that puts those which rope turns together side by side.

    Checkpoints pair channel i with i + rotated_pairs. Queries and keys get the same order, so
    their products stay the same.
    """
    pairs = torch.arange(2 * rotated_pairs).view(2, -1).T.flatten()
    return torch.cat([pairs, torch.arange(2 * rotated_pairs, head_size)])


def _joined(projections: Sequence[nn.Linear], exact: bool, rows: Tensor | None = None) -> Matmul:
    """One matmul that gives the outputs of all `projections`, in the order of `rows`."""
    weight = torch.cat([each.weight for each in projections])
    bias = None
    if projections[0].bias is not None:
        bias = torch.cat([each.bias for each in projections])
    if rows is None:
        return packed(weight, bias, exact)
    return packed(weight[rows], None if bias is None else bias[rows], exact)


class PackedLayer:
    """The attention and the gated SiLU MLP of one layer. The caller norms their inputs.

    `attention` has `q_proj`, `k_proj`, `v_proj` and `o_proj`, and may have Qwen3's `q_norm` and
    `k_norm`. `mlp` has `gate_proj`, `up_proj` and `down_proj`.
    """

    def __init__(
        self, attention: Any, mlp: Any, head_size: int, rotated_pairs: int, exact: bool = True
    ) -> None:
        self.head_size = head_size
        self.heads = attention.q_proj.out_features // head_size
        self.kv_heads = attention.k_proj.out_features // head_size
        rotated_heads = self.heads + self.kv_heads
        channels = _paired_channels(head_size, rotated_pairs)
        rows = torch.arange((rotated_heads + self.kv_heads) * head_size).view(-1, head_size)
        rows[:rotated_heads] = rows[:rotated_heads, channels]
        projections = [attention.q_proj, attention.k_proj, attention.v_proj]
        self._qkv = _joined(projections, exact, rows.flatten())
        self._output = _joined([attention.o_proj], exact)
        self._gate_up = _joined([mlp.gate_proj, mlp.up_proj], exact)
        self._down = _joined([mlp.down_proj], exact)

        self._head_norm = None
        if hasattr(attention, "q_norm"):
            of_queries = attention.q_norm.weight.expand(self.heads, -1)
            of_keys = attention.k_norm.weight.expand(self.kv_heads, -1)
            gains = torch.cat([of_queries, of_keys])[:, channels]
            self._head_norm = RmsNorm(gains, attention.q_norm.variance_epsilon)

    def project(self, normed: Tensor, rotations: Tensor) -> tuple[Tensor, ...]:
        """normed [batch, tokens, inputs] -> queries, keys, values [batch, heads, tokens, size].

        `rotations` is the tokens' `rotation`.
        """
        batch, tokens, _ = normed.shape
        heads = self._qkv(normed).view(batch, tokens, -1, self.head_size)
        rotated = heads.narrow(2, 0, self.heads + self.kv_heads)
        if self._head_norm:
            rotated.copy_(self._head_norm(rotated))
        rotated.view(torch.complex64).mul_(rotations)
        return heads.transpose(1, 2).split_with_sizes([self.heads, self.kv_heads, self.kv_heads], 1)

    def mask_of(self, visible: Tensor) -> Tensor:
        """Boolean [batch, 1, tokens, columns] -> the mask that `attend` takes, in every layer."""
        mask = torch.where(visible, 0.0, -torch.inf)
        if 1 < visible.shape[2] <= _FEW_TOKENS:
            return mask.repeat(1, 1, self.heads // self.kv_heads, 1)
        return mask

    def attend(
        self, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None = None
    ) -> Tensor:
        """What attention adds to the residual stream, [batch, tokens, hidden].

        With no mask, one token sees all columns, and several tokens are all of the columns and
        attend causally.
        """
        batch, heads, tokens, size = queries.shape
        is_causal = mask is None and tokens > 1
        if is_causal or tokens > _FEW_TOKENS:
            attended = functional.scaled_dot_product_attention(
                queries, keys, values, mask, is_causal=is_causal, enable_gqa=True
            )
        else:
            grouped = queries.reshape(batch, self.kv_heads, -1, size)
            attended = functional.scaled_dot_product_attention(grouped, keys, values, mask)
        if tokens > 1:
            attended = attended.reshape(batch, heads, tokens, size).transpose(1, 2)
        return self._output(attended.reshape(batch, tokens, -1))

    def feed_forward(self, normed: Tensor) -> Tensor:
        """What the MLP adds to the residual stream."""
        gate, up = self._gate_up(normed).chunk(2, -1)
        return self._down(functional.silu(gate).mul_(up))
