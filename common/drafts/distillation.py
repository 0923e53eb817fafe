"""A draft's head and its loss against the target, a chunk of tokens at a time.

Logits are by far a step's largest tensors. Each chunk's gradients are taken as soon as its logits
exist, so none are kept, and none are computed twice.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..cpu.matmul import multiply_into
from .precision import matmul_dtype, without_autocast

OUTSIDE = -1
"""The label of a token that the draft's vocabulary lacks."""

_CPU_CHUNK, _GPU_CHUNK = 128, 1024
# So much of the vocabulary stays in a CPU's cache from one operation to the next.
_CPU_TILE = 512


def losses_and_gradients(
    logits: Tensor, teacher: Tensor, labels: Tensor, ce_share: float
) -> tuple[Tensor, Tensor]:
    """Compute the loss of each drafted token, and its gradient with respect to the logits.

    logits [guesses, tokens, vocabulary], teacher [tokens, vocabulary] and labels [tokens] give the
    losses [guesses, tokens], and gradients like `logits`. Both inputs are overwritten.

    With q = softmax(logits), p = softmax(teacher), the label y and c = `ce_share`:

        loss     = (1 - c) · Σ p · (log p - log q)  -  c · log q[y]
        gradient = q - (1 - c) · p - c · onehot(y)

    A label that the draft's vocabulary lacks has no cross-entropy, so its gradient is
    (1 - c) · (q - p). The sums are taken tile by tile, on logits less their maximum.
    """
    student, tiled = logits.float(), logits.is_cpu and not torch.compiler.is_compiling()
    tiles = [(student, teacher)]
    if tiled:
        tiles = list(zip(student.split(_CPU_TILE, -1), teacher.split(_CPU_TILE, -1), strict=True))
    top, teacher_top = student.amax(-1, keepdim=True), teacher.amax(-1, keepdim=True)
    label = labels.clamp(min=0)[:, None].expand_as(top)
    on_label = ((labels != OUTSIDE) * ce_share)[:, None].expand_as(top)
    losses = on_label * (top - student.gather(-1, label))
    total, weighted_difference, teacher_total = (
        torch.zeros_like(x) for x in (top, top, teacher_top)
    )
    for student_tile, teacher_tile in tiles:
        difference = teacher_tile.sub_(teacher_top) - student_tile.sub_(top)
        weighted_difference += difference.mul_(teacher_tile.exp_()).sum(-1, keepdim=True)
        teacher_total += teacher_tile.sum(-1, keepdim=True)
        total += student_tile.exp_().sum(-1, keepdim=True)
    mass = 1 - ce_share + on_label
    losses += (1 - ce_share) * (
        weighted_difference / teacher_total - teacher_total.log()
    ) + mass * total.log()
    own_scale, teacher_scale = mass / total, (1 - ce_share) / teacher_total
    for student_tile, teacher_tile in tiles:
        student_tile.mul_(own_scale).sub_(teacher_tile.mul_(teacher_scale))
    return losses[..., 0], student.scatter_add_(-1, label, -on_label).to(logits.dtype)


@dataclass(frozen=True)
class DistillationTargets:
    """What the draft should predict for some tokens, each of which it guesses several times."""

    teacher: Callable[[Tensor, Tensor], Tensor]
    """From rows of `final` and a buffer, the target's fp32 logits over the draft's vocabulary."""
    final: Tensor
    """[tokens, hidden]: the target's state before each token."""
    labels: Tensor
    """[tokens]: each token's id in the draft's vocabulary."""
    weights: Tensor
    """[guesses, tokens]: the weight of each guess's loss."""
    ce_share: float = 0.0
    loss_function: Callable[[Tensor, Tensor, Tensor, float], tuple[Tensor, Tensor]] = (
        losses_and_gradients
    )


def _logits_in(buffer: Tensor, rows: int, vocabulary: int) -> Tensor:
    """[rows, vocabulary]. A CPU's product is up to twice as fast with the rows innermost."""
    flat = buffer[: rows * vocabulary]
    if buffer.is_cpu:
        return flat.view(vocabulary, rows).T
    return flat.view(rows, vocabulary)


class _Distil(torch.autograd.Function):
    """The head and the loss as one operation, whose forward pass also computes the gradients.

    With logits = hidden · headᵀ, and G the weighted gradient of the logits:

        d hidden = G · head        d head = Gᵀ · hidden
    """

    @staticmethod
    def forward(
        context: Any, hidden: Tensor, head: Tensor, targets: DistillationTargets, dtype: torch.dtype
    ) -> Tensor:
        hidden_gradient = torch.empty_like(hidden) if hidden.requires_grad else None
        head_gradient = torch.zeros_like(head) if head.requires_grad else None
        head, loss = head.to(dtype), hidden.new_zeros((), dtype=torch.float32)
        size = _GPU_CHUNK if hidden.is_cuda else _CPU_CHUNK
        # Allocated once, because fresh pages cost a CPU as much as the softmax on them.
        entries = min(size, hidden.shape[1]) * len(head)
        own_buffer, teacher_buffer = head.new_empty(len(hidden) * entries), head.new_empty(entries)
        for start in range(0, hidden.shape[1], size):
            chunk = slice(start, start + size)
            states, weights = hidden[:, chunk].to(dtype).contiguous(), targets.weights[:, chunk]
            final = targets.final[chunk].to(dtype)
            teacher = targets.teacher(final, _logits_in(teacher_buffer, len(final), len(head)))
            logits = _logits_in(own_buffer, weights.numel(), len(head))
            multiply_into(logits, states.flatten(0, 1), head.T)
            losses, logit_gradients = targets.loss_function(
                logits.view(*weights.shape, -1), teacher, targets.labels[chunk], targets.ce_share
            )
            loss += (losses * weights).sum()
            logit_gradients = logit_gradients.flatten(0, 1)
            if hidden_gradient is not None:
                state_gradients = multiply_into(
                    torch.empty_like(states).flatten(0, 1), logit_gradients, head
                )
                hidden_gradient[:, chunk] = state_gradients.view_as(states) * weights[..., None]
            if head_gradient is not None:
                weighted = (states * weights[..., None]).to(dtype)
                multiply_into(head_gradient, logit_gradients.T, weighted.flatten(0, 1), add=True)
            del teacher, logit_gradients
        context.gradients = [hidden_gradient, head_gradient]
        return loss

    @staticmethod
    def backward(context: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        # Handed over, so that autograd keeps the head's gradient and makes no copy of it.
        gradients = context.__dict__.pop("gradients")
        return *(each if each is None else each.mul_(scale) for each in gradients), None, None


def distil(hidden: Tensor, head: Tensor, targets: DistillationTargets) -> Tensor:
    """hidden [guesses, tokens, hidden], head [vocabulary, hidden] -> the weighted sum of losses.

    Each is the KL from the target's distribution, with a share of cross-entropy on the label.
    """
    dtype = matmul_dtype(head)
    if not torch.is_grad_enabled():
        hidden, head = hidden.detach(), head.detach()
    with without_autocast(hidden.device):
        loss: Tensor = _Distil.apply(hidden, head, targets, dtype)  # type: ignore[no-untyped-call]
    return loss
