"""The two kinds of attention that an appended head has, in the pieces that a chain needs.

Inputs are [..., tokens, hidden], and heads are [..., heads, tokens, size].
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from ...network import Norm, Projections, linear
from ...rotary import Rotary
from .config import AppendedConfig, Latent


def _heads(projected: Tensor, count: int) -> Tensor:
    return torch.unflatten(projected, -1, (count, -1)).transpose(-3, -2)


def _joined(heads: Tensor) -> Tensor:
    return heads.transpose(-3, -2).flatten(-2)


class GroupedAttention(Projections):
    """GLM-4.5's: grouped queries, with a bias on all but the output, and perhaps normed heads."""

    def __init__(self, config: AppendedConfig) -> None:
        super().__init__(config, config.hidden_size)
        self._config = config
        self.o_proj = linear(config.num_attention_heads * config.head_dim, config.hidden_size)
        self.q_norm: nn.Module = nn.Identity()
        self.k_norm: nn.Module = nn.Identity()
        if config.norms_heads:
            self.q_norm, self.k_norm = Norm(config, config.head_dim), Norm(config, config.head_dim)

    def queries(self, x: Tensor, rotary: Rotary, positions: Tensor) -> Tensor:
        heads = _heads(self.q_proj(x), self._config.num_attention_heads)
        rotated: Tensor = rotary(self.q_norm(heads).to(heads.dtype), positions)
        return rotated

    def keys_and_values(
        self, x: Tensor, rotary: Rotary, positions: Tensor
    ) -> tuple[Tensor, Tensor]:
        count = self._config.num_key_value_heads
        keys, values = _heads(self.k_proj(x), count), _heads(self.v_proj(x), count)
        return rotary(self.k_norm(keys).to(keys.dtype), positions), values

    def output(self, attended: Tensor) -> Tensor:
        output: Tensor = self.o_proj(_joined(attended))
        return output


class LatentAttention(nn.Module):
    """DeepSeek's multi-head latent attention, with its latents expanded into plain heads.

    The kernels want one size for queries, keys and values, and scale the scores by that size.
    So the smaller ones are padded with zeros, and the queries carry the rest of the scale.
    """

    def __init__(self, config: AppendedConfig, latent: Latent) -> None:
        super().__init__()
        self._latent, self._count = latent, config.num_attention_heads
        hidden, rotated = config.hidden_size, config.head_dim
        key_size = latent.unrotated_size + rotated
        self._key_parts, self._latent_parts = (
            [latent.unrotated_size, rotated],
            [latent.kv_rank, rotated],
        )
        self._size = max(key_size, latent.value_size)
        self._query_factor = latent.score_factor * (self._size / key_size) ** 0.5
        if latent.query_rank:
            self.q_a_proj = linear(hidden, latent.query_rank)
            self.q_a_layernorm = Norm(config, latent.query_rank)
            self.q_b_proj = linear(latent.query_rank, self._count * key_size)
        else:
            self.q_proj = linear(hidden, self._count * key_size)
        self.kv_a_proj_with_mqa = linear(hidden, latent.kv_rank + rotated)
        self.kv_a_layernorm = Norm(config, latent.kv_rank)
        expanded = latent.unrotated_size + latent.value_size
        self.kv_b_proj = linear(latent.kv_rank, self._count * expanded)
        self.o_proj = linear(self._count * latent.value_size, hidden)

    def _rotated(self, heads: Tensor, rotary: Rotary, positions: Tensor) -> Tensor:
        if self._latent.rope_is_interleaved:
            # Queries and keys are reordered alike, so their products stay the same.
            heads = torch.cat([heads[..., 0::2], heads[..., 1::2]], dim=-1)
        rotated: Tensor = rotary(heads, positions)
        return rotated

    def _padded(self, *parts: Tensor) -> Tensor:
        whole = torch.cat(parts, dim=-1)
        return functional.pad(whole, (0, self._size - whole.shape[-1]))

    def queries(self, x: Tensor, rotary: Rotary, positions: Tensor) -> Tensor:
        if self._latent.query_rank:
            projected = self.q_b_proj(self.q_a_layernorm(self.q_a_proj(x)))
        else:
            projected = self.q_proj(x)
        plain, turning = _heads(projected, self._count).split(self._key_parts, dim=-1)
        padded = self._padded(plain, self._rotated(turning, rotary, positions))
        return padded.mul(self._query_factor)

    def keys_and_values(
        self, x: Tensor, rotary: Rotary, positions: Tensor
    ) -> tuple[Tensor, Tensor]:
        latent, turning = self.kv_a_proj_with_mqa(x).split(self._latent_parts, dim=-1)
        expanded = _heads(self.kv_b_proj(self.kv_a_layernorm(latent)), self._count)
        plain, values = expanded.split([self._latent.unrotated_size, self._latent.value_size], -1)
        # All heads share the rotated part of a key.
        shared = self._rotated(_heads(turning, 1), rotary, positions)
        return self._padded(plain, shared.expand(*plain.shape[:-1], -1)), self._padded(values)

    def output(self, attended: Tensor) -> Tensor:
        output: Tensor = self.o_proj(_joined(attended[..., : self._latent.value_size]))
        return output
