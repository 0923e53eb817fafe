"""The EAGLE3 network, as vLLM computes it and under vLLM's tensor names.

The row at position t pairs the target's states at t with token t+1, and predicts token t+2.
Training and drafting attend differently, so the layer stops before attention and resumes after.
"""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional

from ...data.names import layer_name
from ..precision import product_type
from ..rotary import Rotary
from .config import Eagle3Config


def _linear(inputs: int, outputs: int) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias=False)


class _Norm(nn.RMSNorm):
    def __init__(self, config: Eagle3Config, states: int = 1) -> None:
        super().__init__(states * config.hidden_size, eps=config.rms_norm_eps)

    def forward(self, x: Tensor) -> Tensor:
        # Under autocast the input is bf16 and the weight fp32, and the fused kernel wants one type.
        return super().forward(x.to(self.weight.dtype))


class _Projections(nn.Module):
    def __init__(self, config: Eagle3Config) -> None:
        super().__init__()
        hidden, size = config.hidden_size, config.head_dim
        self.q_proj = _linear(2 * hidden, config.num_attention_heads * size)
        self.k_proj = _linear(2 * hidden, config.num_key_value_heads * size)
        self.v_proj = _linear(2 * hidden, config.num_key_value_heads * size)
        self.o_proj = _linear(config.num_attention_heads * size, hidden)


class _Mlp(nn.Module):
    def __init__(self, config: Eagle3Config) -> None:
        super().__init__()
        self.gate_proj = _linear(config.hidden_size, config.intermediate_size)
        self.up_proj = _linear(config.hidden_size, config.intermediate_size)
        self.down_proj = _linear(config.intermediate_size, config.hidden_size)

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = self.down_proj(functional.silu(self.gate_proj(x)) * self.up_proj(x))
        return output


class _Layer(nn.Module):
    def __init__(self, config: Eagle3Config) -> None:
        super().__init__()
        self.input_layernorm = _Norm(config)
        self.hidden_norm = _Norm(config)
        self.self_attn = _Projections(config)
        self.post_attention_layernorm = _Norm(config)
        self.mlp = _Mlp(config)


class Eagle3Model(nn.Module):
    """Shapes: `...` is any batch, and heads are [..., heads, tokens, head size]."""

    embedding: Tensor
    d2t: Tensor

    def __init__(self, config: Eagle3Config, embedding: Tensor) -> None:
        super().__init__()
        self.config = config
        states = len(config.eagle_aux_hidden_state_layer_ids)
        self.fc_norm = nn.ModuleList(
            _Norm(config) if config.fc_norm else nn.Identity() for _ in range(states)
        )
        self.input_norm = _Norm(config, states) if config.norm_before_fc else nn.Identity()
        self.fc = _linear(states * config.hidden_size, config.hidden_size)
        self.midlayer = _Layer(config)
        self.norm = _Norm(config)
        self.lm_head = _linear(config.hidden_size, config.draft_vocab_size)
        self.rotary = Rotary(
            config.rope_parameters, config.head_dim, config.max_position_embeddings
        )
        self.register_buffer("embedding", embedding, persistent=False)
        # Offsets: target id = draft id + d2t[draft id].
        self.register_buffer("d2t", torch.zeros(config.draft_vocab_size, dtype=torch.int64))

    def fuse(self, states: Mapping[str, Tensor]) -> Tensor:
        """The target's states, each [..., hidden] -> the first step's hidden state."""
        layers = zip(self.config.eagle_aux_hidden_state_layer_ids, self.fc_norm, strict=True)
        joined = torch.cat([norm(states[layer_name(i)]) for i, norm in layers], dim=-1)
        fused: Tensor = self.fc(self.input_norm(joined).to(product_type(self.fc.weight)))
        return fused

    def attention_input(self, tokens: Tensor, hidden: Tensor) -> Tensor:
        """tokens [...], hidden [..., hidden] -> [..., 2 * hidden]."""
        embedded = self.midlayer.input_layernorm(functional.embedding(tokens, self.embedding))
        joined = torch.cat([embedded, self.midlayer.hidden_norm(hidden)], dim=-1)
        # Once here, or autocast would keep a copy for each of the three projections.
        return joined.to(product_type(joined))

    def _heads(self, projected: Tensor) -> Tensor:
        return torch.unflatten(projected, -1, (-1, self.config.head_dim)).transpose(-3, -2)

    def queries(self, inputs: Tensor, positions: Tensor) -> Tensor:
        heads: Tensor = self.rotary(self._heads(self.midlayer.self_attn.q_proj(inputs)), positions)
        return heads

    def keys_and_values(self, inputs: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        attention = self.midlayer.self_attn
        keys = self.rotary(self._heads(attention.k_proj(inputs)), positions)
        return keys, self._heads(attention.v_proj(inputs))

    def finish(self, hidden: Tensor, attended: Tensor) -> Tensor:
        """The rest of the layer. Its output is the next step's hidden state."""
        layer = self.midlayer
        hidden = layer.hidden_norm(hidden) if self.config.norm_before_residual else hidden
        hidden = hidden + layer.self_attn.o_proj(attended.transpose(-3, -2).flatten(-2))
        hidden = hidden + layer.mlp(layer.post_attention_layernorm(hidden))
        output: Tensor = self.norm(hidden) if self.config.norm_output else hidden
        return output

    def normed(self, hidden: Tensor) -> Tensor:
        """From the layer's output to the head's input."""
        normed: Tensor = hidden if self.config.norm_output else self.norm(hidden)
        return normed

    def logits(self, hidden: Tensor) -> Tensor:
        logits: Tensor = self.lm_head(self.normed(hidden))
        return logits

    def best_tokens(self, hidden: Tensor) -> Tensor:
        """As target ids."""
        draft_ids = self.logits(hidden).argmax(-1)
        return draft_ids + self.d2t[draft_ids]
