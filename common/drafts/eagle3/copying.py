"""Initialise attention as an induction head: after a known token, the draft proposes what followed.

Answers repeat their prompts and themselves, and attention that starts at random needs much data to
find that out. Here, one query head of each group is set up for it by least squares.

The draft's input at position t is the target's state at t, and token t+1. Its key is a projection
of that state. Its query predicts the key that position t+1 will have, so it finds earlier positions
with the same token in a similar context. Its value is token t+1, in a form that the draft's head
reads as that token. The projection is onto the directions that are predicted best, as in canonical
correlation analysis.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from ...formats.names import INPUT_IDS
from ...samples.batch import Batch
from .model import Eagle3Model

_TOKENS_PER_INPUT, _MOST_TOKENS = 10, 65_536
_SLOW_FREQUENCY = 0.01
"""Radians per position. Only channels that rope turns slower can match across a distance."""
_MOST_COMPONENTS = 2048
"""The principal components of the target's states to use. The data is too little to fit more."""
_MATCH_LOGIT = 20.0
"""The mean attention logit of a query with the key that it predicts."""
_COPY_SCALE = 0.6
"""The root mean square of a copied token in attention's output, relative to the residual's."""
_SHRINKAGE, _RIDGE = 0.1, 0.1


@dataclass(frozen=True)
class _Observations:
    """The tokens that the fit is made on, in the order of their samples."""

    states: Tensor
    """[tokens, layers × hidden], as `fc` gets them."""
    tokens: Tensor
    """[tokens]: their ids."""
    follows: Tensor
    """[tokens]: whether the entry before it is the token that precedes it in its sample."""


def _observe(model: Eagle3Model, batches: Iterable[Batch]) -> _Observations:
    wanted = min(_TOKENS_PER_INPUT * model.fc.in_features, _MOST_TOKENS)
    states, tokens, follows = [], [], []
    for batch in batches:
        # A sample's first token has states a hundred times the fused_rms size.
        positions = batch.positions()
        indices = positions.nonzero()[:, 0]
        states.append(
            model.joined({name: batch.tensors[name][indices].float() for name in model.reads})
        )
        tokens.append(batch.tensors[INPUT_IDS][indices])
        follows.append(positions[indices] > 1)
        wanted -= len(indices)
        if wanted <= 0:
            break
    return _Observations(torch.cat(states), torch.cat(tokens), torch.cat(follows))


def _ridge(inputs: Tensor, outputs: Tensor) -> Tensor:
    """Fit W [b, a] so that outputs [tokens, b] ≈ inputs [tokens, a] · Wᵀ, by ridge regression.

    Wᵀ = (XᵀX + λ · diag(XᵀX))⁻¹ · XᵀY, with the inputs X, the outputs Y and λ = `_RIDGE`.
    """
    gram = (inputs.T @ inputs).double()
    gram.diagonal().mul_(1 + _RIDGE).add_(1e-6)
    solved: Tensor = torch.linalg.solve(gram, (inputs.T @ outputs).double())
    return solved.T.float()


def _whitening(embedded: Tensor, weights: Tensor) -> Tensor:
    """The PCA whitening [hidden - 1, hidden] of `embedded` [tokens, hidden], strongest first.

    With the weighted covariance U · diag(v) · Uᵀ, it is diag(v + `_SHRINKAGE` · mean(v))^-½ · Uᵀ.
    `weights` is [tokens, 1]. The draft has no bias that could subtract the mean, so the mean's
    direction is projected out.
    """
    mean = functional.normalize((embedded * weights).sum(0), dim=0)
    centred = (embedded - (embedded @ mean)[:, None] * mean) * weights.sqrt()
    variances, directions = torch.linalg.eigh((centred.T @ centred).double())
    sizes = (variances + _SHRINKAGE * variances.mean()).sqrt()
    whitening: Tensor = (directions / sizes).T[1:].flip(0).float()
    return whitening


def _slow_channels(model: Eagle3Model) -> Tensor:
    """The channels of a head that rope turns slowly, slowest first, and at least a quarter."""
    speeds, size = model.rotary.frequencies.repeat(2), model.config.head_dim
    speeds = functional.pad(speeds, (0, size - len(speeds)))
    return speeds.argsort(stable=True)[: max(int((speeds < _SLOW_FREQUENCY).sum()), size // 4, 2)]


def _rms(tensor: Tensor) -> Tensor:
    return tensor.square().mean().sqrt().clamp(min=1e-12)


def _predictable(
    model: Eagle3Model, data: _Observations, count: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The `count` directions of a state that the position before it predicts best, best first.

    Gives three matrices, so that  keys · state(t+1) ≈ by_state · state(t) + by_token · token(t+1).
    `keys` and `by_state` are [count, layers × hidden], and `by_token` is [count, hidden].
    """
    evenly = data.states.new_full((len(data.states), 1), 1 / len(data.states))
    state_whitening = _whitening(data.states, evenly)[:_MOST_COMPONENTS]
    embedded = model.embedded(data.tokens)
    token_whitening = _whitening(embedded, evenly)[:_MOST_COMPONENTS]
    states, later = data.states @ state_whitening.T, data.follows.nonzero()[:, 0]
    inputs = torch.cat([states[later - 1], embedded[later] @ token_whitening.T], dim=1)
    fitted = _ridge(inputs, states[later])
    predicted = (inputs @ fitted.T).double()
    directions = torch.linalg.eigh(predicted.T @ predicted)[1].T.flip(0)[:count].float()
    by_state, by_token = (directions @ fitted).split(
        [len(state_whitening), len(token_whitening)], 1
    )
    return directions @ state_whitening, by_state @ state_whitening, by_token @ token_whitening


def _set_queries_and_keys(model: Eagle3Model, data: _Observations) -> None:
    """Set queries and keys, and the output channels of `fc` that they read."""
    config, attention = model.config, model.midlayer.self_attn
    groups, hidden, size = config.num_key_value_heads, config.hidden_size, config.head_dim
    # Keys and queries take up to a quarter of the fused state each. The rest stays free.
    slow = _slow_channels(model)[: max(hidden // 4 // groups, 1)]
    count = len(slow) * groups
    of_key, by_state, by_token = _predictable(model, data, count)
    fused_rms = _rms(model.fc(data.states))
    sizes = [_rms(data.states @ each.T) for each in (of_key, by_state)]
    model.fc.weight[:count] = of_key * fused_rms / sizes[0]
    model.fc.weight[count : 2 * count] = by_state * fused_rms / sizes[1]

    # After the norm, those channels have a root mean square of 1, and `sizes` undoes that.
    fused, later = model.midlayer.hidden_norm(model.fc(data.states)), data.follows.nonzero()[:, 0]
    predicted_keys = fused[later - 1, count : 2 * count] * sizes[1]
    predicted_keys += model.embedded(data.tokens[later]) @ by_token.T
    mean_dot = (predicted_keys * fused[later, :count]).sum(1).mean() / groups
    # The mean logit is gain² · mean_dot · (rope's scale)² / √size, which is to be `_MATCH_LOGIT`.
    gain = (_MATCH_LOGIT / (mean_dot * model.rotary.scale**2 / size**0.5).clamp(min=1e-6)).sqrt()
    queries = attention.q_proj.weight.view(groups, -1, size, 2 * hidden)[:, 0].zero_()
    keys = attention.k_proj.weight.view(groups, size, 2 * hidden)
    keys[:, slow] = 0
    for group in range(groups):
        # Each group matches by other directions, so that they do not err together.
        own = torch.arange(group, count, groups, device=slow.device)
        keys[group, slow, hidden + own] = gain
        queries[group, slow, hidden + count + own] = gain * sizes[1]
        queries[group, slow, :hidden] = gain * by_token[own]


def _set_values_and_outputs(
    model: Eagle3Model, encoder: Tensor, codes: Tensor, weights: Tensor, residual_rms: float
) -> None:
    """Make a value the code of its token, and the output a state that the head reads as that token.

    `encoder` [values, hidden] turns an embedding into its code. `codes` [draft vocabulary, values]
    and `weights` [draft vocabulary, 1] are those of the vocabulary's entries.
    """
    config, attention = model.config, model.midlayer.self_attn
    groups, hidden, size = config.num_key_value_heads, config.hidden_size, config.head_dim
    # head · decoderᵀ ≈ codes, so a token's logit is the dot product of its code and the copied one.
    decoder = _ridge(model.head * weights.sqrt(), codes * weights.sqrt())  # [values, hidden]
    output_rms = _rms(codes @ decoder * (weights * len(weights)).sqrt())
    attention.v_proj.weight.copy_(functional.pad(encoder, (0, hidden)))
    outputs = attention.o_proj.weight.view(hidden, groups, -1, size)
    scaled = decoder.T * _COPY_SCALE * residual_rms / output_rms
    outputs[:, :, 0] = scaled.view(hidden, groups, size)


@torch.no_grad()
def start_copying(model: Eagle3Model, batches: Iterable[Batch]) -> None:
    """Initialise a new model in place, from as many `batches` on its device as the fit needs."""
    config, data = model.config, _observe(model, batches)
    kept = torch.arange(len(model.d2t), device=model.d2t.device) + model.d2t
    # The root of a count, or a few frequent tokens would decide everything.
    weights = (data.tokens.bincount(minlength=config.vocab_size)[kept, None] + 0.1).sqrt()
    weights /= weights.sum()
    embedded = model.embedded(kept)
    whitening = _whitening(embedded, weights)
    _set_queries_and_keys(model, data)
    groups, size = config.num_key_value_heads, config.head_dim
    channels = torch.arange(groups * size).view(size, groups).T.flatten() % len(whitening)
    encoder = whitening[channels]
    residual_rms = 1.0
    if not config.norm_before_residual:
        residual_rms = float(_rms(model.fc(data.states)))
    _set_values_and_outputs(model, encoder, embedded @ encoder.T, weights, residual_rms)
