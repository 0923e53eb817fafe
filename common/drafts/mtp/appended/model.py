"""The network of an appended head, as vLLM computes it and under the checkpoint's names."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional

from ....formats.names import FINAL
from ....targets.teacher import TargetHead
from ...chain.network import ChainNetwork
from ...network import Mlp, Norm, linear
from ...precision import without_autocast
from ..experts import Experts
from .attention import GroupedAttention, LatentAttention
from .config import AppendedConfig


class _Router(nn.Module):
    e_score_correction_bias: Tensor
    """[experts]: it balances their load. It is frozen, and stays in fp32 as engines keep it."""

    def __init__(self, config: AppendedConfig) -> None:
        super().__init__()
        self._routing = config.routing
        experts, hidden = config.routing.experts, config.hidden_size
        self.weight = nn.Parameter(torch.randn(experts, hidden) * hidden**-0.5)
        self.register_buffer("e_score_correction_bias", torch.zeros(experts), persistent=False)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """x [tokens, hidden] -> the chosen experts and their weights, each [tokens, k]."""
        routing = self._routing
        with without_autocast(x.device):
            scores = functional.linear(x.float(), self.weight.float()).sigmoid()
        # The bias decides which experts are chosen, and does not weigh them.
        biased = scores.detach() + self.e_score_correction_bias
        by_group = torch.unflatten(biased, 1, (routing.groups, -1))  # [tokens, groups, experts]
        best = by_group.topk(2).values.sum(-1).topk(routing.groups_per_token).indices
        closed = by_group.new_full(by_group.shape[:2], -torch.inf).scatter(1, best, 0.0)
        chosen = (by_group + closed[..., None]).flatten(1).topk(routing.experts_per_token).indices
        weights = scores.gather(1, chosen)
        if routing.normalises:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
        return chosen, weights * routing.factor


class _Mixture(nn.Module):
    def __init__(self, config: AppendedConfig) -> None:
        super().__init__()
        hidden, width = config.hidden_size, config.intermediate_size
        self.gate = _Router(config)
        self.experts = Experts(config.routing.experts, hidden, width)
        self.shared_experts = Mlp(hidden, config.shared_experts * width)

    def forward(self, x: Tensor) -> Tensor:
        tokens = x.flatten(0, -2)
        chosen, weights = self.gate(tokens)
        routed: Tensor = (self.experts(tokens, chosen) * weights[..., None]).sum(1)
        shared: Tensor = self.shared_experts(x)
        return shared + routed.view_as(x).to(x.dtype)


class AppendedModel(ChainNetwork):
    config: AppendedConfig
    reads_final = True

    def __init__(self, config: AppendedConfig, embedding: Tensor, head: TargetHead) -> None:
        super().__init__(config, embedding)
        self.enorm, self.hnorm = Norm(config), Norm(config)
        self.eh_proj = linear(2 * config.hidden_size, config.hidden_size)
        self.input_layernorm, self.post_attention_layernorm = Norm(config), Norm(config)
        self.self_attn: GroupedAttention | LatentAttention
        if config.latent:
            self.self_attn = LatentAttention(config, config.latent)
        else:
            self.self_attn = GroupedAttention(config)
        self.mlp = _Mixture(config)
        self.shared_head = nn.ModuleDict({"norm": Norm(config)})
        self.lm_head = head

    def fuse(self, states: Mapping[str, Tensor]) -> Tensor:
        return states[FINAL]

    def _projected(self, embedded: Tensor, hidden: Tensor) -> Tensor:
        """The layer's input, which also starts its residual."""
        fused: Tensor = self.eh_proj(torch.cat([self.enorm(embedded), self.hnorm(hidden)], dim=-1))
        return fused

    def attention_input(self, tokens: Tensor, hidden: Tensor) -> Tensor:
        return self._projected(functional.embedding(tokens, self.embedding), hidden)

    def context_input(self, tokens: Tensor, hidden: Tensor, text_positions: Tensor) -> Tensor:
        """vLLM puts zeros in place of the embedding at position 0."""
        embedded = functional.embedding(tokens, self.embedding)
        return self._projected(embedded * (text_positions != 0)[..., None], hidden)

    def queries(self, inputs: Tensor, positions: Tensor) -> Tensor:
        return self.self_attn.queries(self.input_layernorm(inputs), self.rotary, positions)

    def keys_and_values(self, inputs: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        return self.self_attn.keys_and_values(self.input_layernorm(inputs), self.rotary, positions)

    def finish(self, hidden: Tensor, inputs: Tensor, attended: Tensor) -> Tensor:
        """The normed state is fed back. For GLM, vLLM before 0.36 feeds back the one before it."""
        hidden = inputs + self.self_attn.output(attended)
        hidden = hidden + self.mlp(self.post_attention_layernorm(hidden))
        output: Tensor = self.shared_head["norm"](hidden)
        return output
