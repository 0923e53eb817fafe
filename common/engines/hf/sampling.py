"""Pick tokens so that the choice depends only on the logits, the request's seed and the place."""

import random
from collections.abc import Sequence

import torch
from torch import Tensor

from ...cpu.weights import argmax
from ..protocol import Sampling

NOT_FINITE = -1
"""In place of a token, where the logits hold a NaN or an infinity that would win."""


def _draw(logits: Tensor, sampling: Sampling, draws: Tensor) -> Tensor:
    scaled, order = logits.float() / sampling.temperature, None
    # Sorting a vocabulary can take longer than a small model does.
    if sampling.top_k or sampling.top_p < 1:
        scaled, order = scaled.topk(min(sampling.top_k or 2**31, scaled.shape[-1]))
    probabilities = scaled.softmax(-1)
    if sampling.top_p < 1:
        probabilities = probabilities * (probabilities.cumsum(-1) - probabilities < sampling.top_p)
    bounds = probabilities.cumsum(-1)
    found = torch.searchsorted(bounds, draws[..., None] * bounds[..., -1:])
    # Bounds that are NaN give a place past the end.
    found = found.clamp(max=bounds.shape[-1] - 1)
    return (found if order is None else order.gather(-1, found))[..., 0]


def pick(
    logits: Tensor,
    samplings: Sequence[Sampling],
    seeds: Sequence[int],
    done: Sequence[int],
    depths: Sequence[Sequence[int]] | None = None,
) -> Tensor:
    """logits [batch, places, vocabulary] -> tokens [batch, places].

    `done` counts each answer's tokens so far. Since a place always draws the same number,
    speculation and batching leave a sampled answer as it is. In a draft tree, `depths` gives
    each column's place.
    """
    picked, places = argmax(logits), depths or [range(logits.shape[1])] * len(logits)
    # A NaN counts as the largest value, so the winner shows it.
    is_finite = logits.gather(-1, picked[..., None])[..., 0].isfinite()
    for sampling in {each for each in samplings if each.temperature}:
        rows = [row for row, each in enumerate(samplings) if each == sampling]
        draws = [
            [random.Random(f"{seeds[r]}/{done[r] + p}").random() for p in places[r]] for r in rows
        ]
        picked[rows] = _draw(logits[rows], sampling, torch.tensor(draws, device=logits.device))
    return picked.where(is_finite, NOT_FINITE)
