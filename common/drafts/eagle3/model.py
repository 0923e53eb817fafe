"""The EAGLE3 network, as vLLM computes it and under vLLM's tensor names."""

from collections.abc import Mapping
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..chain.network import ChainNetwork
from ..network import Mlp, Norm, NormedProjections, Projections, linear
from ..precision import matmul_dtype
from .config import Eagle3Config


class _Layer(nn.Module):
    def __init__(self, config: Eagle3Config) -> None:
        super().__init__()
        self.input_layernorm = Norm(config)
        self.hidden_norm = Norm(config)
        self.self_attn: Projections
        if config.norms_heads:
            self.self_attn = NormedProjections(config, 2 * config.hidden_size)
        else:
            self.self_attn = Projections(config, 2 * config.hidden_size)
        self.post_attention_layernorm = Norm(config)
        self.mlp = Mlp(config.hidden_size, config.intermediate_size)


class Eagle3Model(ChainNetwork):
    config: Eagle3Config
    lm_head: nn.Linear

    def __init__(self, config: Eagle3Config, embedding: Tensor) -> None:
        super().__init__(config, embedding)
        joined = len(config.layers) * config.hidden_size
        if config.fc_norm:
            self.fc_norm = nn.ModuleList(Norm(config) for _ in config.layers)
        self.input_norm: nn.Module = nn.Identity()
        if config.norm_before_fc:
            self.input_norm = Norm(config, joined)
        self.fc = linear(joined, config.hidden_size)
        self.midlayer = _Layer(config)
        self.norm = Norm(config)
        self.lm_head = linear(config.hidden_size, config.draft_vocab_size)

    def joined(self, states: Mapping[str, Tensor]) -> Tensor:
        """Concatenate the target's states into the input of `fc`, [..., layers × hidden]."""
        joined: Tensor = self.input_norm(torch.cat([states[name] for name in self.reads], dim=-1))
        if not self.config.fc_norm:
            return joined
        layers = zip(self.fc_norm, joined.chunk(len(self.reads), dim=-1), strict=True)
        return torch.cat([norm(state) for norm, state in layers], dim=-1)

    def fuse(self, states: Mapping[str, Tensor]) -> Tensor:
        fused: Tensor = self.fc(self.joined(states).to(matmul_dtype(self.fc.weight)))
        return fused

    def embedded(self, tokens: Tensor) -> Tensor:
        """The normed embeddings of tokens [...], as [..., hidden]."""
        normed: Tensor = self.midlayer.input_layernorm(functional.embedding(tokens, self.embedding))
        return normed

    def attention_input(self, tokens: Tensor, hidden: Tensor) -> Tensor:
        """Concatenate the normed embeddings and the normed hidden state, as [..., 2 × hidden]."""
        joined = torch.cat([self.embedded(tokens), self.midlayer.hidden_norm(hidden)], dim=-1)
        # Once here, or autocast would keep a copy for each of the three projections.
        return joined.to(matmul_dtype(joined))

    def queries(self, inputs: Tensor, positions: Tensor) -> Tensor:
        attention = self.midlayer.self_attn
        if isinstance(attention, NormedProjections):
            return self.rotated(attention.q_norm, attention.q_proj(inputs), positions)
        heads: Tensor = self.rotary(self.split(attention.q_proj(inputs)), positions)
        return heads

    def keys_and_values(self, inputs: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        attention = self.midlayer.self_attn
        if isinstance(attention, NormedProjections):
            keys = self.rotated(attention.k_norm, attention.k_proj(inputs), positions)
        else:
            keys = self.rotary(self.split(attention.k_proj(inputs)), positions)
        return keys, self.split(attention.v_proj(inputs))

    def finish(self, hidden: Tensor, inputs: Tensor, attended: Tensor) -> Tensor:
        layer = self.midlayer
        if self.config.norm_before_residual:
            hidden = layer.hidden_norm(hidden)
        hidden = hidden + layer.self_attn.o_proj(attended.transpose(-3, -2).flatten(-2))
        hidden = hidden + layer.mlp(layer.post_attention_layernorm(hidden))
        if self.config.norm_output:
            hidden = self.norm(hidden)
        return cast(Tensor, hidden)

    def normed(self, hidden: Tensor) -> Tensor:
        if self.config.norm_output:
            return hidden
        normed: Tensor = self.norm(hidden)
        return normed
