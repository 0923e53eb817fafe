"""The DSpark network, as vLLM computes it and under vLLM's tensor names.

With the backbone's output z of a slot, and the token x that was drafted before it:

    e = markov_w1[x]    logits = lm_head(z) + markov_w2 · e    confidence = sigmoid(proj([z, e]))
"""

import torch
from torch import Tensor, nn

from ..dflash.model import DflashModel, principal_components
from ..network import linear
from .config import DsparkConfig


class _MarkovHead(nn.Module):
    def __init__(self, config: DsparkConfig) -> None:
        super().__init__()
        self.markov_w1 = nn.Embedding(config.vocab_size, config.markov_rank)
        self.markov_w2 = linear(config.markov_rank, config.draft_vocab_size)

    def forward(self, previous: Tensor) -> Tensor:
        """Target ids [...] -> what they add to the next token's logits [..., draft vocabulary]."""
        bias: Tensor = self.markov_w2(self.markov_w1(previous))
        return bias


class _ConfidenceHead(nn.Module):
    def __init__(self, config: DsparkConfig) -> None:
        super().__init__()
        self._reads_token, inputs = config.confidence_head_with_markov, config.hidden_size
        if self._reads_token:
            inputs += config.markov_rank
        self.proj = linear(inputs, 1, bias=True)

    def forward(self, hidden: Tensor, of_previous: Tensor) -> Tensor:
        """z [..., hidden] and e [..., rank] -> the logit [...] of the chance of acceptance."""
        if self._reads_token:
            hidden = torch.cat([hidden, of_previous], dim=-1)
        logits: Tensor = self.proj(hidden)
        return logits[..., 0].float()


class DsparkModel(DflashModel):
    config: DsparkConfig

    def __init__(
        self, config: DsparkConfig, embedding: Tensor, target_head: nn.Module | None
    ) -> None:
        super().__init__(config, embedding, target_head)
        self.markov_head = _MarkovHead(config)
        self.confidence_head = None
        if config.enable_confidence_head:
            self.confidence_head = _ConfidenceHead(config)

    @torch.no_grad()
    def start_own_parts(self, target_head: Tensor) -> None:
        markov = self.markov_head
        markov.markov_w1.weight.copy_(principal_components(self.embedding, self.config.markov_rank))
        markov.markov_w2.weight.zero_()

    def tokens_after(self, hidden: Tensor, previous: Tensor) -> Tensor:
        return self.best_of(self.drafting_logits(hidden) + self.markov_head(previous))

    def walk(self, hidden: Tensor, anchors: Tensor) -> Tensor:
        tokens = [anchors]
        for logits in self.drafting_logits(hidden).unbind(1):
            tokens.append(self.best_of(logits + self.markov_head(tokens[-1])))
        return torch.stack(tokens[1:], dim=1)
