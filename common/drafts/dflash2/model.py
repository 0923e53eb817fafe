"""The DFlash 2 network, as vLLM computes it and under vLLM's tensor names."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..dflash.model import DflashLayer, DflashModel, Sublayer, principal_components
from ..network import linear
from .config import Dflash2Config


class _Convolutions(nn.Module):
    """Two causal convolutions over the slots of a block: before a sublayer, and after it.

    The coefficients of both depend on the sublayer's input u. With the group size G, side s gives

        y'[i, c] = Σ_t (base[s, t, c] + projection(u[i])[s, t, c // G]) · y[i - t, c]

    It starts as the identity.
    """

    def __init__(self, config: Dflash2Config) -> None:
        super().__init__()
        taps, hidden = config.conv_kernel_size, config.hidden_size
        self._shape = (2, taps, hidden // config.conv_group_size)
        base = torch.zeros(2, taps, hidden)
        base[:, 0] = 1
        self.base_kernel = nn.Parameter(base)
        self.kernel_projection = linear(hidden, 2 * taps * self._shape[-1])
        nn.init.zeros_(self.kernel_projection.weight)

    def _convolve(self, side: int, inputs: Tensor, computed: Tensor) -> Tensor:
        """inputs [blocks, slots, hidden], with `computed` [blocks, slots, 2, taps, groups]."""
        grouped = torch.unflatten(inputs, -1, (self._shape[-1], -1))  # [..., groups, G]
        bases = self.base_kernel[side].view(-1, *grouped.shape[-2:])
        terms: list[Tensor] = []
        for tap, base in enumerate(bases):
            # Nothing comes from before the block.
            earlier = functional.pad(grouped, (0, 0, 0, 0, tap, 0))[:, : grouped.shape[1]]
            terms.append((base + computed[:, :, side, tap, :, None]) * earlier)
        return sum(terms[1:], terms[0]).flatten(-2)

    def forward(self, sublayer: Sublayer, inputs: Tensor) -> Tensor:
        computed = torch.unflatten(self.kernel_projection(inputs), -1, self._shape)
        return self._convolve(1, sublayer(self._convolve(0, inputs, computed)), computed)


class _Layer(DflashLayer):
    mixes_slots = True

    def __init__(self, config: Dflash2Config) -> None:
        super().__init__(config)
        self.attention_conv, self.mlp_conv = _Convolutions(config), _Convolutions(config)

    def attention_update(self, hidden: Tensor, attention: Sublayer) -> Tensor:
        update: Tensor = self.attention_conv(attention, self.input_layernorm(hidden))
        return update

    def mlp_update(self, hidden: Tensor) -> Tensor:
        update: Tensor = self.mlp_conv(self.mlp, self.post_attention_layernorm(hidden))
        return update


class _Selector(nn.Module):
    """Rates a slot's candidate c after the token b, given the backbone's output z:

    Σ_r predecessor[b, r] · hidden_projection(z)[r] · successor[c, r]
    """

    def __init__(self, config: Dflash2Config) -> None:
        super().__init__()
        table = (config.vocab_size, config.selector_rank)
        self.predecessor_codebook = nn.Parameter(torch.zeros(table))
        self.successor_codebook = nn.Parameter(torch.zeros(table))
        self.hidden_projection = linear(config.hidden_size, config.selector_rank)

    def forward(self, hidden: Tensor, previous: Tensor, candidates: Tensor) -> Tensor:
        """hidden [..., hidden], previous [...] and candidates [..., count] -> [..., count]."""
        predecessor = functional.embedding(previous, self.predecessor_codebook)
        successors = functional.embedding(candidates, self.successor_codebook)
        query: Tensor = predecessor * self.hidden_projection(hidden)
        return (successors @ query[..., None])[..., 0].float()


class Dflash2Model(DflashModel):
    config: Dflash2Config
    layer_class = _Layer

    def __init__(
        self, config: Dflash2Config, embedding: Tensor, target_head: nn.Module | None
    ) -> None:
        super().__init__(config, embedding, target_head)
        self.candidate_selector = _Selector(config)

    @torch.no_grad()
    def start_own_parts(self, target_head: Tensor) -> None:
        selector, rank = self.candidate_selector, self.config.selector_rank
        # So that the product of two rows has a variance of one.
        scale = rank**-0.25
        selector.predecessor_codebook.copy_(principal_components(self.embedding, rank) * scale)
        selector.successor_codebook.copy_(principal_components(target_head, rank) * scale)
        selector.hidden_projection.weight.zero_()

    def embedded(self, tokens: Tensor) -> Tensor:
        return super().embedded(tokens) * (self.config.input_embedding_scale or 1)

    def candidates(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """The best tokens of each slot: their fp32 logits and their ids, each [..., count]."""
        best, tokens = logits.topk(self.config.selector_top_k)
        best = best.float() * (self.config.output_multiplier or 1)
        cap = self.config.final_logit_softcapping
        if cap:
            best = (best / cap).tanh() * cap
        return best, tokens

    def _select(self, hidden: Tensor, previous: Tensor, logits: Tensor, tokens: Tensor) -> Tensor:
        scores = logits + self.candidate_selector(hidden, previous, tokens)
        return tokens.gather(-1, scores.argmax(-1, keepdim=True))[..., 0]

    def tokens_after(self, hidden: Tensor, previous: Tensor) -> Tensor:
        return self._select(hidden, previous, *self.candidates(self.drafting_logits(hidden)))

    def walk(self, hidden: Tensor, anchors: Tensor) -> Tensor:
        logits, candidates = self.candidates(self.drafting_logits(hidden))
        tokens = [anchors]
        for slot in range(hidden.shape[1]):
            tokens.append(
                self._select(hidden[:, slot], tokens[-1], logits[:, slot], candidates[:, slot])
            )
        return torch.stack(tokens[1:], dim=1)
