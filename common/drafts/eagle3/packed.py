"""EAGLE3 drafting on a CPU, through a packed layer and not the modules that train."""

from collections.abc import Generator

import torch
from torch import Tensor, nn
from torch.nn import functional

from ...cpu.layer import PackedLayer, RmsNorm, rotation
from ...cpu.weights import argmax, likeliest, packed
from ...speculation import Candidates, Verified
from ..cache import within
from ..chain.proposer import AutoregressiveProposer
from .model import Eagle3Model


class PackedEagle3:
    """What `Eagle3Model` computes, with weights that are prepared once for all requests."""

    def __init__(self, model: Eagle3Model) -> None:
        config, layer = model.config, model.midlayer
        self.model = model

        def norm(module: nn.RMSNorm) -> RmsNorm:
            return RmsNorm(module.weight, config.rms_norm_eps)

        self._fc = packed(model.fc.weight, exact=False)
        self._state_norm = None
        if config.fc_norm:
            gains = torch.stack(list(model.fc_norm.parameters()))
            self._state_norm = RmsNorm(gains, config.rms_norm_eps)
        # One call norms the embedding and the hidden state, each with its own gain.
        gains = torch.stack([layer.input_layernorm.weight, layer.hidden_norm.weight])
        self._input_norm = RmsNorm(gains, config.rms_norm_eps)
        self._mlp_norm, self._final_norm = norm(layer.post_attention_layernorm), norm(model.norm)
        pairs = len(model.rotary.frequencies)
        self.layer = PackedLayer(layer.self_attn, layer.mlp, config.head_dim, pairs, exact=False)
        self.logits = packed(model.head, exact=False)
        self.target_ids = torch.arange(len(model.d2t)) + model.d2t
        self._rotations = torch.empty(0)

    def fuse(self, states: dict[str, Tensor]) -> Tensor:
        """Make the hidden state for depth 0 from the target's, each [batch, tokens, hidden]."""
        reads = self.model.reads
        joined = self.model.input_norm(torch.cat([states[name] for name in reads], dim=-1))
        if self._state_norm:
            joined = self._state_norm(joined.unflatten(-1, (len(reads), -1))).flatten(-2)
        return self._fc(joined)

    def rotations(self, positions: Tensor, position_limit: int) -> Tensor:
        """The `rotation` of positions [batch, tokens], or [batch, tokens, 3] with M-RoPE."""
        rotary, size = self.model.rotary, self.layer.head_size
        if rotary.axes is not None:
            return rotation(*rotary.cos_and_sin(positions), size)
        if len(self._rotations) < position_limit:
            self._rotations = rotation(*rotary.cos_and_sin(torch.arange(2 * position_limit)), size)
        return self._rotations[positions]

    def attention_input(self, tokens: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """tokens [batch, tokens] -> the input of attention, and the start of the residual."""
        embedded = torch.embedding(self.model.embedding, tokens).float()
        normed = self._input_norm(torch.stack([embedded, hidden], dim=-2))
        if self.model.config.norm_before_residual:
            hidden = normed[..., 1, :]
        return normed.flatten(-2), hidden

    def finish(self, residual: Tensor) -> tuple[Tensor, Tensor]:
        """From the residual after attention, give the state to feed back, and the head's input."""
        hidden = self.layer.feed_forward(self._mlp_norm(residual)).add_(residual)
        normed = self._final_norm(hidden)
        if self.model.config.norm_output:
            return normed, normed
        return hidden, normed


def _at_last(columns: Tensor, last: Tensor) -> Tensor:
    """Take each request's column `last`: [batch, tokens, ...] -> [batch, 1, ...]."""
    # For one request, a view spares an index operator.
    if len(last) == 1:
        return columns.narrow(1, int(last), 1)
    return columns[torch.arange(len(last))[:, None], last[:, None]]


class PackedProposer(AutoregressiveProposer):
    """Drafts what `ChainProposer` does, in fewer operators."""

    def __init__(self, draft: PackedEagle3) -> None:
        super().__init__(draft.model.read_layers, reads_final=False)
        self._draft = draft

    def _best_tokens(self, output: Tensor) -> Tensor:
        return self._draft.target_ids.take(argmax(self._draft.logits(output)))

    def _likeliest(self, output: Tensor, count: int) -> Candidates:
        probabilities, draft_ids = likeliest(self._draft.logits(output), count)
        return self._draft.target_ids.take(draft_ids), probabilities

    def _outputs(self, verified: Verified) -> Generator[Tensor, Tensor, None]:
        draft, layer = self._draft, self._draft.layer
        positions = draft.model.positions(verified.positions, verified.target_positions)
        inputs, residual = draft.attention_input(verified.following, draft.fuse(verified.states))
        # Video may put a target's positions past the count of its tokens.
        position_limit = int(positions.max()) + 1
        queries, keys, values = layer.project(inputs, draft.rotations(positions, position_limit))
        keys, values = self._cache.append(keys, values)

        queries = _at_last(queries.transpose(1, 2), verified.last).transpose(1, 2)
        residual, position = _at_last(residual, verified.last), _at_last(positions, verified.last)
        visible, mask, window = None, None, draft.model.config.sliding_window
        if window or not verified.mask.all():
            visible = verified.mask
        while True:
            if visible is not None:
                mask = layer.mask_of(within(window, visible)[:, None, None])
            hidden, normed = draft.finish(layer.attend(queries, keys, values, mask).add_(residual))
            tokens = yield normed
            position, position_limit = position + 1, position_limit + 1
            inputs, residual = draft.attention_input(tokens, hidden)
            queries, keys, values = layer.project(inputs, draft.rotations(position, position_limit))
            keys, values = self._cache.append_drafted(keys, values)
            if visible is not None:
                visible = functional.pad(visible, (0, 1), value=True)
