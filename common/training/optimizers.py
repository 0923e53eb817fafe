"""The optimizers of a draft, and their learning rate at each step."""

import math
from collections.abc import Callable

import torch
from torch import nn

from ..drafts.protocol import Draft
from .options import TrainingGroup

# Each gives the share of the peak learning rate, from the share of the decay that is left.
_DECAYS: dict[str, Callable[[float], float]] = {
    "linear": lambda left: left,
    "cosine": lambda left: (1 - math.cos(math.pi * left)) / 2,
    "warmup_stable_decay": lambda left: min(left / 0.2, 1),
    "constant": lambda left: 1,
}
# Heads, and tables with a row for each token.
_NOT_INNER = ("lm_head", "markov_head", "confidence_head", "codebook")


def learning_rate_factor(options: TrainingGroup, step: float, steps: int) -> float:
    """The share of the peak learning rate, after `step` of all `steps` optimizer steps."""
    warmup = options.warmup_steps
    if warmup is None:
        warmup = min(1000, steps // 20)
    if step < warmup:
        return min((step + 1) / warmup, 1)
    left = (steps - step) / (steps - warmup)
    return _DECAYS[options.lr_scheduler_type](left)


def _suits_muon(name: str, weight: nn.Parameter) -> bool:
    return weight.dim() == 2 and not any(part in name for part in _NOT_INNER)


def optimizers_of(draft: Draft, options: TrainingGroup) -> list[torch.optim.Optimizer]:
    """AdamW for all trained weights, or Muon for the inner matrices and AdamW for the rest."""
    trained = {name: weight for name, weight in draft.named_parameters() if weight.requires_grad}
    inner = [
        name for name in trained if options.optim == "muon" and _suits_muon(name, trained[name])
    ]
    matrices, decay = [trained.pop(name) for name in inner], options.weight_decay
    adam = torch.optim.AdamW(trained.values(), betas=(0.9, 0.95), weight_decay=decay, fused=True)
    if not matrices:
        return [adam]
    # Scaled so that one learning rate serves both.
    return [adam, torch.optim.Muon(matrices, weight_decay=decay, adjust_lr_fn="match_rms_adamw")]
