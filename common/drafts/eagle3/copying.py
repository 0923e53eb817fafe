"""A start from which the draft copies: after a token that it has seen, it proposes what followed.

Answers repeat their prompts and themselves, and attention that starts at random needs much data to
find that out. Here, one query head of each group is set up for it by least squares. The row at t
holds token t+1, and states that tell tokens t and t-1. So its key names t and t-1, its query asks
for t+1 and t, and its value is t+1, in a form that the draft's head reads as that token.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from ...data.names import INPUT_IDS
from ...data.samples import Batch
from .model import Eagle3Model

_ROWS_PER_INPUT, _MOST_ROWS = 10, 65_536
_SLOW = 0.01
"""Radians per position. Only channels that rope turns slower can match across a distance."""
_EARLIER_SHARE = 0.35
"""Of those channels, for the earlier of the two tokens."""
_MATCH = 12.0
"""The attention logit of two tokens that both match."""
_LOUDNESS = 0.6
"""Of a copied token, against the residual."""
_SOFTENING, _RIDGE = 0.1, 0.1


@dataclass(frozen=True)
class _Seen:
    states: Tensor
    """[rows, layers × hidden], as `fc` gets them."""
    tokens: Tensor
    """[2, rows]: each row's own token, and the one before."""


def _seen(model: Eagle3Model, batches: Iterable[Batch]) -> Iterator[_Seen]:
    wanted = min(_ROWS_PER_INPUT * model.fc.in_features, _MOST_ROWS)
    for batch in batches:
        # A sample's first token has none before it, and states a hundred times the usual size.
        rows, ids = batch.positions().nonzero()[:, 0], batch.tensors[INPUT_IDS]
        states = {name: batch.tensors[name][rows].float() for name in model.reads}
        yield _Seen(model.joined(states), torch.stack([ids[rows], ids[rows - 1]]))
        if (wanted := wanted - len(rows)) <= 0:
            return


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


def _match(model: Eagle3Model, seen: _Seen, whitening: Tensor) -> None:
    """Set queries and keys, and the rows of `fc` that they read."""
    config, attention = model.config, model.midlayer.self_attn
    groups, hidden, size = config.num_key_value_heads, config.hidden_size, config.head_dim
    # Half of the fused state stays free for all else that the draft must know.
    slow = _slow_channels(model)[: max(hidden // 2 // groups, 2)]
    earlier = max(round(len(slow) * _EARLIER_SHARE), 1)
    later = len(slow) - earlier
    # Each group names tokens by other channels, so that they do not err together.
    naming = whitening[torch.arange(later * groups) % len(whitening)]
    own, before = (model.embedded(tokens) @ naming.T for tokens in seen.tokens)
    names = torch.cat([own, before[:, : earlier * groups]], dim=1)
    fitted = _fit(seen.states, names)
    model.fc.weight[: len(fitted)] = fitted * _size(model.fc(seen.states)) / _size(names)

    told = model.midlayer.hidden_norm(model.fc(seen.states))[:, : len(fitted)]
    unit = _size(told[:, : len(naming)]) / _size(own)
    logit = (told * names).sum(1).mean() / unit / groups * model.rotary.scale**2 / size**0.5
    gain = (_MATCH / logit.clamp(min=1e-6)).sqrt()
    queries = attention.q_proj.weight.view(groups, -1, size, 2 * hidden)[:, 0].zero_()
    keys = attention.k_proj.weight.view(groups, size, 2 * hidden)
    keys[:, slow] = 0
    for group in range(groups):
        fused = hidden + torch.arange(group, len(fitted), groups)
        keys[group, slow, fused] = gain / unit
        queries[group, slow[:later], :hidden] = gain * naming[group::groups]
        queries[group, slow[later:], fused[:earlier]] = gain / unit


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
    config, parts = model.config, list(_seen(model, batches))
    seen = _Seen(torch.cat([p.states for p in parts]), torch.cat([p.tokens for p in parts], dim=1))
    del parts
    kept = torch.arange(len(model.d2t), device=model.d2t.device) + model.d2t
    # The root of a count, or a few frequent tokens would decide everything.
    weights = (seen.tokens[0].bincount(minlength=config.vocab_size)[kept, None] + 0.1).sqrt()
    weights /= weights.sum()
    embedded = model.embedded(kept)
    whitening = _whitening(embedded, weights)
    _match(model, seen, whitening)
    groups, size = config.num_key_value_heads, config.head_dim
    channels = torch.arange(groups * size).view(size, groups).T.flatten() % len(whitening)
    naming = whitening[channels]
    residual = 1.0 if config.norm_before_residual else float(_size(model.fc(seen.states)))
    _carry(model, naming, embedded @ naming.T, weights, residual)
