"""EAGLE3 drafting on a CPU, through a packed layer and not the modules that train."""

from collections.abc import Generator, Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional

from ...cpu.layer import PackedLayer, RmsNorm, rotation
from ...cpu.search import PackedHead
from ...cpu.weights import packed
from ...speculation import Candidates, Verified
from ..cache import DraftCache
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
        self.search = PackedHead(model.head)
        self.target_ids = torch.arange(len(model.d2t)) + model.d2t
        self._turns = torch.empty(0)

    def fuse(self, states: dict[str, Tensor]) -> Tensor:
        """The target's states, each [batch, tokens, hidden] -> the first step's hidden state."""
        stacked = torch.stack([states[name] for name in self.model.reads], dim=-2)
        if self._state_norm:
            stacked = self._state_norm(stacked)
        return self._fc(self.model.input_norm(stacked.flatten(-2)))

    def turns(self, positions: Tensor, below: int) -> Tensor:
        """The `rotation` of positions [batch, tokens], or [batch, tokens, 3] with M-RoPE."""
        rotary, size = self.model.rotary, self.layer.head_size
        if rotary.axes is not None:
            return rotation(*rotary.cos_and_sin(positions), size)
        if len(self._turns) < below:
            self._turns = rotation(*rotary.cos_and_sin(torch.arange(2 * below)), size)
        return self._turns[positions]

    def attention_input(self, tokens: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """tokens [batch, tokens] -> the input of attention, and the start of the residual."""
        embedded = torch.embedding(self.model.embedding, tokens).float()
        normed = self._input_norm(torch.stack([embedded, hidden], dim=-2))
        if self.model.config.norm_before_residual:
            hidden = normed[..., 1, :]
        return normed.flatten(-2), hidden

    def finish(self, residual: Tensor) -> tuple[Tensor, Tensor]:
        """The residual after attention -> the next step's hidden state, and the head's input."""
        hidden = self.layer.feed_forward(self._mlp_norm(residual)).add_(residual)
        normed = self._final_norm(hidden)
        return normed if self.model.config.norm_output else hidden, normed


def _at_last(columns: Tensor, last: Tensor) -> Tensor:
    """[batch, tokens, ...] -> [batch, 1, ...]. For one request, a view spares an index operator."""
    if len(last) == 1:
        return columns.narrow(1, int(last), 1)
    return columns[torch.arange(len(last))[:, None], last[:, None]]


class PackedProposer:
    """As `ChainProposer`: its cache has the target's columns, and the target's mask serves it."""

    reads_final = False

    def __init__(self, draft: PackedEagle3) -> None:
        self._draft, self._cache = draft, DraftCache()
        self.layers = tuple(draft.model.read_layers)

    def propose(self, verified: Verified, count: int) -> list[list[int]]:
        draft, steps = self._draft, self._steps(verified)
        drafted = [draft.target_ids.take(draft.search(next(steps)))]
        while len(drafted) < count:
            drafted.append(draft.target_ids.take(draft.search(steps.send(drafted[-1]))))
        proposals: list[list[int]] = torch.cat(drafted, dim=1).tolist()
        return proposals

    def candidates(self, verified: Verified, count: int) -> Iterator[Candidates]:
        draft, steps = self._draft, self._steps(verified)
        normed = next(steps)
        while True:
            rows, chances = draft.search.likeliest(normed[:, 0], count)
            tokens = draft.target_ids.take(rows)
            yield tokens, chances
            normed = steps.send(tokens[:, :1])

    def _steps(self, verified: Verified) -> Generator[Tensor, Tensor, None]:
        """Gives each step's input to the head, and is sent the token [batch, 1] that follows."""
        draft, layer = self._draft, self._draft.layer
        positions = draft.model.positions(verified.positions, verified.target_positions)
        inputs, residual = draft.attention_input(verified.following, draft.fuse(verified.states))
        # Video may put a target's positions past the count of its tokens.
        below = int(positions.max()) + 1
        queries, keys, values = layer.project(inputs, draft.turns(positions, below))
        keys, values = self._cache.append(keys, values)

        queries = _at_last(queries.transpose(1, 2), verified.last).transpose(1, 2)
        residual, position = _at_last(residual, verified.last), _at_last(positions, verified.last)
        visible = None if verified.mask.all() else verified.mask
        while True:
            mask = None if visible is None else layer.mask_of(visible[:, None, None])
            hidden, normed = draft.finish(layer.attend(queries, keys, values, mask).add_(residual))
            tokens = yield normed
            position, below = position + 1, below + 1
            inputs, residual = draft.attention_input(tokens, hidden)
            queries, keys, values = layer.project(inputs, draft.turns(position, below))
            keys, values = self._cache.append_drafted(keys, values)
            if visible is not None:
                visible = functional.pad(visible, (0, 1), value=True)

    def keep(self, rows: Tensor) -> None:
        self._cache.keep(rows)
