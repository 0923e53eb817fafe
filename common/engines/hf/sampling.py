"""Pick tokens so that the choice depends only on the logits, the request's seed and the place."""

import random
from collections.abc import Sequence

import torch
from torch import Tensor

from ..protocol import Sampling


def pick(logits: Tensor, sampling: Sampling, seeds: Sequence[int], done: Sequence[int]) -> Tensor:
    """logits [batch, places, vocabulary] -> tokens [batch, places].

    `done` counts each answer's tokens so far. Since a place always draws the same number,
    speculation and batching leave a sampled answer as it is.
    """
    if sampling.temperature == 0:
        return logits.argmax(-1)
    ranked, order = (logits.float() / sampling.temperature).sort(dim=-1, descending=True)
    chances = ranked[..., : sampling.top_k].softmax(-1)
    if sampling.top_p < 1:
        chances = chances * (chances.cumsum(-1) - chances < sampling.top_p)
    bounds = chances.cumsum(-1)
    draws = [
        [random.Random(f"{seed}/{start + place}").random() for place in range(logits.shape[1])]
        for seed, start in zip(seeds, done, strict=True)
    ]
    drawn = torch.tensor(draws, device=logits.device)[..., None] * bounds[..., -1:]
    return order.gather(-1, torch.searchsorted(bounds, drawn))[..., 0]
