"""A start from which the draft copies: after a token that it has seen, it proposes what followed.

Answers repeat their prompts and themselves, and attention that starts at random needs much data to
find that out. Here, one query head of each group is set up for it by least squares.

The row at t holds the target's state at t, and token t+1. Its key is a projection of that state.
Its query predicts the key that row t+1 will have, so it finds earlier rows with the same token in a
like context. Its value is token t+1, in a form that the draft's head reads as that token. The
projection is onto the directions that are predicted best, as in canonical correlation analysis.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from ...formats.names import INPUT_IDS
from ...samples.batch import Batch
from .model import Eagle3Model

_ROWS_PER_INPUT, _MOST_ROWS = 10, 65_536
_SLOW = 0.01
"""Radians per position. Only channels that rope turns slower can match across a distance."""
_MOST_COMPONENTS = 2048
"""Of the target's states. The rows are too few to fit more."""
_MATCH = 20.0
"""The mean attention logit of a query with the key that it predicts."""
_LOUDNESS = 0.6
"""Of a copied token, against the residual."""
_SOFTENING, _RIDGE = 0.1, 0.1


@dataclass(frozen=True)
class _Seen:
    states: Tensor
    """[rows, layers × hidden], as `fc` gets them."""
    tokens: Tensor
    """[rows]: each row's own token."""
    follows: Tensor
    """[rows]: whether the row before is that of the token before."""


def _seen(model: Eagle3Model, batches: Iterable[Batch]) -> _Seen:
    wanted = min(_ROWS_PER_INPUT * model.fc.in_features, _MOST_ROWS)
    states, tokens, follows = [], [], []
    for batch in batches:
        # A sample's first token has states a hundred times the usual size.
        positions = batch.positions()
        rows = positions.nonzero()[:, 0]
        states.append(
            model.joined({name: batch.tensors[name][rows].float() for name in model.reads})
        )
        tokens.append(batch.tensors[INPUT_IDS][rows])
        follows.append(positions[rows] > 1)
        wanted -= len(rows)
        if wanted <= 0:
            break
    return _Seen(torch.cat(states), torch.cat(tokens), torch.cat(follows))


def _fit(inputs: Tensor, outputs: Tensor) -> Tensor:
    """Ridge regression: [rows, a] and [rows, b] -> [b, a]."""
    gram = (inputs.T @ inputs).double()
    gram.diagonal().mul_(1 + _RIDGE).add_(1e-6)
    solved: Tensor = torch.linalg.solve(gram, (inputs.T @ outputs).double())
    return solved.T.float()


def _whitening(embedded: Tensor, weights: Tensor) -> Tensor:
    """[hidden - 1, hidden]: to channels of like size, no mean and no correlation, strongest first.

    embedded [tokens, hidden], weights [tokens, 1]. With no bias to subtract the mean, its
    direction is left out.
    """
    mean = functional.normalize((embedded * weights).sum(0), dim=0)
    centred = (embedded - (embedded @ mean)[:, None] * mean) * weights.sqrt()
    variances, directions = torch.linalg.eigh((centred.T @ centred).double())
    sizes = (variances + _SOFTENING * variances.mean()).sqrt()
    whitening: Tensor = (directions / sizes).T[1:].flip(0).float()
    return whitening


def _slow_channels(model: Eagle3Model) -> Tensor:
    """Slowest first. Where rope is fast in all, the slowest quarter."""
    speeds, size = model.rotary.frequencies.repeat(2), model.config.head_dim
    speeds = functional.pad(speeds, (0, size - len(speeds)))
    return speeds.argsort(stable=True)[: max(int((speeds < _SLOW).sum()), size // 4, 2)]


def _size(rows: Tensor) -> Tensor:
    return rows.square().mean().sqrt().clamp(min=1e-12)


def _predictable(model: Eagle3Model, seen: _Seen, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """The `count` directions of a state that the row before it predicts best, best first.

    Gives three matrices, so that  keys · state(t+1) ≈ by_state · state(t) + by_token · token(t+1).
    `keys` and `by_state` are [count, layers × hidden], and `by_token` is [count, hidden].
    """
    evenly = seen.states.new_full((len(seen.states), 1), 1 / len(seen.states))
    state_whitening = _whitening(seen.states, evenly)[:_MOST_COMPONENTS]
    embedded = model.embedded(seen.tokens)
    token_whitening = _whitening(embedded, evenly)[:_MOST_COMPONENTS]
    states, later = seen.states @ state_whitening.T, seen.follows.nonzero()[:, 0]
    inputs = torch.cat([states[later - 1], embedded[later] @ token_whitening.T], dim=1)
    fitted = _fit(inputs, states[later])
    predicted = (inputs @ fitted.T).double()
    directions = torch.linalg.eigh(predicted.T @ predicted)[1].T.flip(0)[:count].float()
    by_state, by_token = (directions @ fitted).split(
        [len(state_whitening), len(token_whitening)], 1
    )
    return directions @ state_whitening, by_state @ state_whitening, by_token @ token_whitening


def _match(model: Eagle3Model, seen: _Seen) -> None:
    """Set queries and keys, and the rows of `fc` that they read."""
    config, attention = model.config, model.midlayer.self_attn
    groups, hidden, size = config.num_key_value_heads, config.hidden_size, config.head_dim
    # Keys and queries take up to a quarter of the fused state each. The rest stays free.
    slow = _slow_channels(model)[: max(hidden // 4 // groups, 1)]
    count = len(slow) * groups
    of_key, by_state, by_token = _predictable(model, seen, count)
    usual = _size(model.fc(seen.states))
    sizes = [_size(seen.states @ each.T) for each in (of_key, by_state)]
    model.fc.weight[:count] = of_key * usual / sizes[0]
    model.fc.weight[count : 2 * count] = by_state * usual / sizes[1]

    # After the norm, those rows of `fc` have a size of 1, and `sizes` undoes that.
    fused, later = model.midlayer.hidden_norm(model.fc(seen.states)), seen.follows.nonzero()[:, 0]
    asked = fused[later - 1, count : 2 * count] * sizes[1]
    asked += model.embedded(seen.tokens[later]) @ by_token.T
    product = (asked * fused[later, :count]).sum(1).mean() / groups
    gain = (_MATCH / (product * model.rotary.scale**2 / size**0.5).clamp(min=1e-6)).sqrt()
    queries = attention.q_proj.weight.view(groups, -1, size, 2 * hidden)[:, 0].zero_()
    keys = attention.k_proj.weight.view(groups, size, 2 * hidden)
    keys[:, slow] = 0
    for group in range(groups):
        # Each group matches by other directions, so that they do not err together.
        own = torch.arange(group, count, groups, device=slow.device)
        keys[group, slow, hidden + own] = gain
        queries[group, slow, hidden + count + own] = gain * sizes[1]
        queries[group, slow, :hidden] = gain * by_token[own]


def _carry(model: Eagle3Model, naming: Tensor, names: Tensor, weights: Tensor, to: float) -> None:
    """Set values and outputs. naming [values, hidden] gives names [draft vocabulary, values]."""
    config, attention = model.config, model.midlayer.self_attn
    groups, hidden, size = config.num_key_value_heads, config.hidden_size, config.head_dim
    # A logit is then the likeness of its token's name to the name that was copied.
    reading = _fit(model.head * weights.sqrt(), names * weights.sqrt())
    loudness = _size(names @ reading * (weights * len(weights)).sqrt())
    attention.v_proj.weight.copy_(functional.pad(naming, (0, hidden)))
    outputs = attention.o_proj.weight.view(hidden, groups, -1, size)
    outputs[:, :, 0] = (reading.T * _LOUDNESS * to / loudness).view(hidden, groups, size)


@torch.no_grad()
def start_copying(model: Eagle3Model, batches: Iterable[Batch]) -> None:
    """Changes a new model. It takes as many batches as it needs, on the model's device."""
    config, seen = model.config, _seen(model, batches)
    kept = torch.arange(len(model.d2t), device=model.d2t.device) + model.d2t
    # The root of a count, or a few frequent tokens would decide everything.
    weights = (seen.tokens.bincount(minlength=config.vocab_size)[kept, None] + 0.1).sqrt()
    weights /= weights.sum()
    embedded = model.embedded(kept)
    whitening = _whitening(embedded, weights)
    _match(model, seen)
    groups, size = config.num_key_value_heads, config.head_dim
    channels = torch.arange(groups * size).view(size, groups).T.flatten() % len(whitening)
    naming = whitening[channels]
    residual = 1.0 if config.norm_before_residual else float(_size(model.fc(seen.states)))
    _carry(model, naming, embedded @ naming.T, weights, residual)
