"""A draft's head and its loss against the target, a chunk of tokens at a time.

Logits are by far a step's largest tensors. Each chunk's gradients are taken as soon as its logits
exist, so none are kept, and none are computed twice.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.linalg import vecdot

from .precision import product_type, without_autocast

OUTSIDE = -1
"""The label of a token that the draft's vocabulary lacks."""

_CPU_CHUNK, _GPU_CHUNK = 128, 1024


def losses_and_slopes(
    logits: Tensor, teacher: Tensor, labels: Tensor, ce_share: float
) -> tuple[Tensor, Tensor]:
    """logits [guesses, tokens, vocabulary], teacher [tokens, vocabulary], labels [tokens].

    Gives the losses [guesses, tokens], and their derivatives by the logits, which it overwrites.
    """
    teacher = teacher.log_softmax(-1)
    wanted = teacher.exp()
    floor = vecdot(wanted, teacher) * (1 - ce_share)
    student = logits.float()
    student.sub_(student.amax(-1, keepdim=True))
    mass = torch.ones_like(floor)
    if ce_share:
        on_label = (labels != OUTSIDE) * ce_share
        wanted.mul_(1 - ce_share).scatter_add_(1, labels.clamp(min=0)[:, None], on_label[:, None])
        mass = 1 - ce_share + on_label
    agreement = torch.stack([vecdot(guess, wanted) for guess in student])
    total = student.exp_().sum(-1)
    slopes = student.mul_((mass / total)[..., None]).sub_(wanted)
    return floor - agreement + mass * total.log(), slopes.to(logits.dtype)


@dataclass(frozen=True)
class Lesson:
    """What to learn about some tokens, each of which the draft guesses several times."""

    teacher: Callable[[Tensor], Tensor]
    """From rows of `final` to the target's fp32 logits over the draft's vocabulary."""
    final: Tensor
    """[tokens, hidden]: the target's state before each token."""
    labels: Tensor
    """[tokens]: each token's id in the draft's vocabulary."""
    weights: Tensor
    """[guesses, tokens]"""
    ce_share: float = 0.0
    measure: Callable[[Tensor, Tensor, Tensor, float], tuple[Tensor, Tensor]] = losses_and_slopes


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if total.dtype == left.dtype:
        total.addmm_(left, right)
    else:
        total.add_(left @ right)


class _Distil(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, hidden: Tensor, head: Tensor, lesson: Lesson, dtype: torch.dtype
    ) -> Tensor:
        to_hidden = torch.empty_like(hidden) if hidden.requires_grad else None
        to_head = torch.zeros_like(head) if head.requires_grad else None
        head, loss = head.to(dtype), hidden.new_zeros((), dtype=torch.float32)
        size = _GPU_CHUNK if hidden.is_cuda else _CPU_CHUNK
        for start in range(0, hidden.shape[1], size):
            chunk = slice(start, start + size)
            states, weights = hidden[:, chunk].to(dtype).contiguous(), lesson.weights[:, chunk]
            teacher = lesson.teacher(lesson.final[chunk].to(dtype))
            losses, slopes = lesson.measure(
                states @ head.T, teacher, lesson.labels[chunk], lesson.ce_share
            )
            loss += (losses * weights).sum()
            if to_hidden is not None:
                to_hidden[:, chunk] = (slopes @ head) * weights[..., None]
            if to_head is not None:
                weighted = (states * weights[..., None]).to(dtype)
                _add_product(to_head, slopes.flatten(0, 1).T, weighted.flatten(0, 1))
            del teacher, slopes
        context.gradients = [to_hidden, to_head]
        return loss

    @staticmethod
    def backward(context: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        # Handed over, so that autograd keeps the head's gradient and makes no copy of it.
        gradients = context.__dict__.pop("gradients")
        return *(each if each is None else each.mul_(scale) for each in gradients), None, None


def distil(hidden: Tensor, head: Tensor, lesson: Lesson) -> Tensor:
    """hidden [guesses, tokens, hidden], head [vocabulary, hidden] -> the weighted sum of losses.

    Each is the KL from the target's distribution, with a share of cross-entropy on the label.
    """
    dtype = product_type(head)
    if not torch.is_grad_enabled():
        hidden, head = hidden.detach(), head.detach()
    with without_autocast(hidden.device):
        loss: Tensor = _Distil.apply(hidden, head, lesson, dtype)  # type: ignore[no-untyped-call]
    return loss
