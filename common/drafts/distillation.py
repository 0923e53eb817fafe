"""A draft's head and its loss against the target, a chunk of tokens at a time.

Logits are by far a step's largest tensors. Each chunk's gradients are taken as soon as its logits
exist, so none are kept, and none are computed twice.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..products import multiply_into
from .precision import product_type, without_autocast

OUTSIDE = -1
"""The label of a token that the draft's vocabulary lacks."""

_CPU_CHUNK, _GPU_CHUNK = 128, 1024
# So much of the vocabulary stays in a CPU's cache from one operation to the next.
_CPU_TILE = 512


def losses_and_slopes(
    logits: Tensor, teacher: Tensor, labels: Tensor, ce_share: float
) -> tuple[Tensor, Tensor]:
    """logits [guesses, tokens, vocabulary], teacher [tokens, vocabulary], labels [tokens].

    Gives the losses [guesses, tokens], and their derivatives by the logits. It overwrites both.
    """
    student, tiled = logits.float(), logits.is_cpu and not torch.compiler.is_compiling()
    tiles = [(student, teacher)]
    if tiled:
        tiles = list(zip(student.split(_CPU_TILE, -1), teacher.split(_CPU_TILE, -1), strict=True))
    top, teacher_top = student.amax(-1, keepdim=True), teacher.amax(-1, keepdim=True)
    label = labels.clamp(min=0)[:, None].expand_as(top)
    on_label = ((labels != OUTSIDE) * ce_share)[:, None].expand_as(top)
    losses = on_label * (top - student.gather(-1, label))
    total, gap, teacher_total = (torch.zeros_like(x) for x in (top, top, teacher_top))
    for guessed, wanted in tiles:
        apart = wanted.sub_(teacher_top) - guessed.sub_(top)
        gap += apart.mul_(wanted.exp_()).sum(-1, keepdim=True)
        teacher_total += wanted.sum(-1, keepdim=True)
        total += guessed.exp_().sum(-1, keepdim=True)
    mass = 1 - ce_share + on_label
    losses += (1 - ce_share) * (gap / teacher_total - teacher_total.log()) + mass * total.log()
    own_scale, teacher_scale = mass / total, (1 - ce_share) / teacher_total
    for guessed, wanted in tiles:
        guessed.mul_(own_scale).sub_(wanted.mul_(teacher_scale))
    return losses[..., 0], student.scatter_add_(-1, label, -on_label).to(logits.dtype)


@dataclass(frozen=True)
class Lesson:
    """What to learn about some tokens, each of which the draft guesses several times."""

    teacher: Callable[[Tensor, Tensor], Tensor]
    """From rows of `final`, and room, to the target's fp32 logits over the draft's vocabulary."""
    final: Tensor
    """[tokens, hidden]: the target's state before each token."""
    labels: Tensor
    """[tokens]: each token's id in the draft's vocabulary."""
    weights: Tensor
    """[guesses, tokens]"""
    ce_share: float = 0.0
    measure: Callable[[Tensor, Tensor, Tensor, float], tuple[Tensor, Tensor]] = losses_and_slopes


def _logits_in(room: Tensor, rows: int, vocabulary: int) -> Tensor:
    """[rows, vocabulary]. A CPU's product is up to twice as fast with the rows innermost."""
    flat = room[: rows * vocabulary]
    return flat.view(vocabulary, rows).T if room.is_cpu else flat.view(rows, vocabulary)


class _Distil(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, hidden: Tensor, head: Tensor, lesson: Lesson, dtype: torch.dtype
    ) -> Tensor:
        to_hidden = torch.empty_like(hidden) if hidden.requires_grad else None
        to_head = torch.zeros_like(head) if head.requires_grad else None
        head, loss = head.to(dtype), hidden.new_zeros((), dtype=torch.float32)
        size = _GPU_CHUNK if hidden.is_cuda else _CPU_CHUNK
        # Allocated once, because fresh pages cost a CPU as much as the softmax on them.
        room = min(size, hidden.shape[1]) * len(head)
        own_room, teacher_room = head.new_empty(len(hidden) * room), head.new_empty(room)
        for start in range(0, hidden.shape[1], size):
            chunk = slice(start, start + size)
            states, weights = hidden[:, chunk].to(dtype).contiguous(), lesson.weights[:, chunk]
            final = lesson.final[chunk].to(dtype)
            teacher = lesson.teacher(final, _logits_in(teacher_room, len(final), len(head)))
            logits = _logits_in(own_room, weights.numel(), len(head))
            multiply_into(logits, states.flatten(0, 1), head.T)
            losses, slopes = lesson.measure(
                logits.view(*weights.shape, -1), teacher, lesson.labels[chunk], lesson.ce_share
            )
            loss += (losses * weights).sum()
            slopes = slopes.flatten(0, 1)
            if to_hidden is not None:
                to_states = multiply_into(torch.empty_like(states).flatten(0, 1), slopes, head)
                to_hidden[:, chunk] = to_states.view_as(states) * weights[..., None]
            if to_head is not None:
                weighted = (states * weights[..., None]).to(dtype)
                multiply_into(to_head, slopes.T, weighted.flatten(0, 1), add=True)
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
