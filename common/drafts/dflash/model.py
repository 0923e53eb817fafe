"""The DFlash network, as vLLM computes it and under vLLM's tensor names.

A block is the last accepted token and some mask tokens, each of which predicts the token at its own
position. Every layer attends to the whole block, and to the target's states before it.
"""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..network import Mlp, Norm, Projections, RotaryDraftNetwork, linear
from ..precision import matmul_dtype
from .config import DflashConfig

KeysAndValues = tuple[Tensor, Tensor]
Attention = Callable[[int, Tensor, KeysAndValues], Tensor]
"""Computes a layer's attention, from its number and its blocks' queries, keys and values.

All are heads [blocks, heads, block size, head size], and so is the result.
"""


class _Attention(Projections):
    def __init__(self, config: DflashConfig) -> None:
        super().__init__(config, config.hidden_size)
        self.q_norm, self.k_norm = Norm(config, config.head_dim), Norm(config, config.head_dim)


class _Layer(nn.Module):
    def __init__(self, config: DflashConfig) -> None:
        super().__init__()
        self.input_layernorm = Norm(config)
        self.self_attn = _Attention(config)
        self.post_attention_layernorm = Norm(config)
        self.mlp = Mlp(config.hidden_size, config.intermediate_size)


class DflashModel(RotaryDraftNetwork):
    config: DflashConfig

    def __init__(
        self, config: DflashConfig, embedding: Tensor, target_head: nn.Module | None
    ) -> None:
        """With no `target_head` to share, it has a head of its own."""
        super().__init__(config, embedding)
        self.fc = linear(len(config.layers) * config.hidden_size, config.hidden_size)
        self.hidden_norm, self.norm = Norm(config), Norm(config)
        self._stack = [_Layer(config) for _ in range(config.num_hidden_layers)]
        self.layers = nn.ModuleList(self._stack)
        self.lm_head = target_head or linear(config.hidden_size, config.draft_vocab_size)

    def _keys_and_values(self, layer: _Layer, inputs: Tensor, positions: Tensor) -> KeysAndValues:
        attention = layer.self_attn
        keys = self.rotated(attention.k_norm, attention.k_proj(inputs), positions)
        return keys, self.split(attention.v_proj(inputs))

    def context(self, states: Mapping[str, Tensor], positions: Tensor) -> list[KeysAndValues]:
        """Make each layer's keys and values from the target's states [..., tokens, hidden]."""
        dtype = matmul_dtype(self.fc.weight)
        joined = torch.cat([states[name] for name in self.reads], dim=-1).to(dtype)
        fused = self.hidden_norm(self.fc(joined)).to(dtype)
        return [self._keys_and_values(layer, fused, positions) for layer in self._stack]

    def blocks(self, anchors: Tensor, positions: Tensor, drafted: int, attend: Attention) -> Tensor:
        """Run the layers on blocks of `drafted` masks, and give [blocks, drafted, hidden].

        `anchors` and `positions` [blocks] are the id and the position of each one's first token.
        """
        tokens = functional.pad(anchors[:, None], (0, drafted), value=self.config.mask_token_id)
        positions = positions[:, None] + torch.arange(drafted + 1, device=positions.device)
        hidden = functional.embedding(tokens, self.embedding).to(self.norm.weight.dtype)
        for number, layer in enumerate(self._stack):
            attention, inputs = (
                layer.self_attn,
                layer.input_layernorm(hidden).to(matmul_dtype(hidden)),
            )
            queries = self.rotated(attention.q_norm, attention.q_proj(inputs), positions)
            attended = attend(number, queries, self._keys_and_values(layer, inputs, positions))
            if layer is self._stack[-1]:
                # The anchor predicts nothing, so its last MLP is left out.
                hidden, attended = hidden[:, 1:], attended[:, :, 1:]
            hidden = hidden + attention.o_proj(attended.transpose(1, 2).flatten(2))
            hidden = hidden + layer.mlp(layer.post_attention_layernorm(hidden))
        output: Tensor = self.norm(hidden)
        return output
