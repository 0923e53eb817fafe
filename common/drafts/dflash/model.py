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
"""From a layer's number, and its blocks' queries, keys and values, to what they attend to."""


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
        own = layer.self_attn
        keys = self.rotated(own.k_norm, own.k_proj(inputs), positions)
        return keys, self.split(own.v_proj(inputs))

    def context(self, states: Mapping[str, Tensor], positions: Tensor) -> list[KeysAndValues]:
        """The target's states, each [..., tokens, hidden] -> each layer's keys and values."""
        dtype = matmul_dtype(self.fc.weight)
        joined = torch.cat([states[name] for name in self.reads], dim=-1).to(dtype)
        fused = self.hidden_norm(self.fc(joined)).to(dtype)
        return [self._keys_and_values(layer, fused, positions) for layer in self._stack]

    def blocks(self, anchors: Tensor, positions: Tensor, drafted: int, attend: Attention) -> Tensor:
        """Each block's first token and its position, [blocks] -> [blocks, drafted, hidden]."""
        tokens = functional.pad(anchors[:, None], (0, drafted), value=self.config.mask_token_id)
        positions = positions[:, None] + torch.arange(drafted + 1, device=positions.device)
        hidden = functional.embedding(tokens, self.embedding).to(self.norm.weight.dtype)
        for number, layer in enumerate(self._stack):
            own, inputs = layer.self_attn, layer.input_layernorm(hidden).to(matmul_dtype(hidden))
            queries = self.rotated(own.q_norm, own.q_proj(inputs), positions)
            attended = attend(number, queries, self._keys_and_values(layer, inputs, positions))
            if layer is self._stack[-1]:
                hidden, attended = hidden[:, 1:], attended[:, :, 1:]
            hidden = hidden + own.o_proj(attended.transpose(1, 2).flatten(2))
            hidden = hidden + layer.mlp(layer.post_attention_layernorm(hidden))
        output: Tensor = self.norm(hidden)
        return output
