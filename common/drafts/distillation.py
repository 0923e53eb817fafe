"""A draft's head and its loss against the target, a chunk of tokens at a time.

Logits are by far training's largest tensors. Each chunk's gradients are taken as soon as its logits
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
    (1 - c) · (q - p). The code takes the sums tile by tile, on shifted logits: with
    s = logits - max(logits), t = teacher - max(teacher), S = Σ exp(s) and T = Σ exp(t),

        Σ p · (log p - log q) = Σ exp(t) · (t - s) / T - log T + log S
        -log q[y]             = -s[y] + log S
    """
    student = logits.float()
    tiles = [(student, teacher)]
    if logits.is_cpu and not torch.compiler.is_compiling():
        tiles = list(zip(student.split(_CPU_TILE, -1), teacher.split(_CPU_TILE, -1), strict=True))
    student_max, teacher_max = student.amax(-1, keepdim=True), teacher.amax(-1, keepdim=True)
    label = labels.clamp(min=0)[:, None].expand_as(student_max)
    # c, or 0 for a label that the draft's vocabulary lacks.
    ce_weight = ((labels != OUTSIDE) * ce_share)[:, None].expand_as(student_max)
    losses = ce_weight * (student_max - student.gather(-1, label))

    # After this loop, the tiles hold exp(s) and exp(t).
    student_sum, teacher_sum = torch.zeros_like(student_max), torch.zeros_like(teacher_max)
    weighted_difference = torch.zeros_like(student_max)
    for student_tile, teacher_tile in tiles:
        difference = teacher_tile.sub_(teacher_max) - student_tile.sub_(student_max)
        weighted_difference += difference.mul_(teacher_tile.exp_()).sum(-1, keepdim=True)
        teacher_sum += teacher_tile.sum(-1, keepdim=True)
        student_sum += student_tile.exp_().sum(-1, keepdim=True)
    total_weight = 1 - ce_share + ce_weight
    teacher_terms = weighted_difference / teacher_sum - teacher_sum.log()
    losses += (1 - ce_share) * teacher_terms + total_weight * student_sum.log()

    # After this one, the student's tiles hold the gradient, except for its term of the label.
    student_scale, teacher_scale = total_weight / student_sum, (1 - ce_share) / teacher_sum
    for student_tile, teacher_tile in tiles:
        student_tile.mul_(student_scale).sub_(teacher_tile.mul_(teacher_scale))
    return losses[..., 0], student.scatter_add_(-1, label, -ce_weight).to(logits.dtype)


@dataclass(frozen=True)
class DistillationTargets:
    """What the draft should predict for some tokens, each of which it guesses several times."""

    teacher: Callable[[Tensor, Tensor], Tensor]
    """Gives the target's fp32 logits over the draft's vocabulary, from states and a buffer."""
    final: Tensor
    """[tokens, hidden]: the target's state before each token."""
    labels: Tensor
    """[tokens]: each token's id in the draft's vocabulary."""
    weights: Tensor
    """[guesses, tokens]: the weight of each guess's loss."""
    ce_share: float = 0.0
    """The share of the loss that is cross-entropy on the label. The rest is KL divergence."""
    loss_function: Callable[[Tensor, Tensor, Tensor, float], tuple[Tensor, Tensor]] = (
        losses_and_gradients
    )


def _logits_in(buffer: Tensor, tokens: int, vocabulary: int) -> Tensor:
    """View the start of `buffer` as logits [tokens, vocabulary].

    On a CPU the tokens are innermost in memory, where the matmul is up to twice as fast.
    """
    flat = buffer[: tokens * vocabulary]
    if buffer.is_cpu:
        return flat.view(vocabulary, tokens).T
    return flat.view(tokens, vocabulary)


class _Distil(torch.autograd.Function):
    """The head and the loss as one operation, whose forward pass also computes the gradients.

    With logits = hidden · headᵀ, and G the weighted gradient of the logits:

        d hidden = G · head        d head = Gᵀ · hidden
    """

    @staticmethod
    def forward(
        context: Any, hidden: Tensor, head: Tensor, targets: DistillationTargets, dtype: torch.dtype
    ) -> Tensor:
        hidden_gradient = head_gradient = None
        if hidden.requires_grad:
            hidden_gradient = torch.empty_like(hidden)
        if head.requires_grad:
            head_gradient = torch.zeros_like(head)
        head, loss = head.to(dtype), hidden.new_zeros((), dtype=torch.float32)
        size = _CPU_CHUNK
        if hidden.is_cuda:
            size = _GPU_CHUNK
        # Allocated once, because fresh pages cost a CPU as much as the softmax on them.
        entries = min(size, hidden.shape[1]) * len(head)
        student_buffer, teacher_buffer = (
            head.new_empty(len(hidden) * entries),
            head.new_empty(entries),
        )
        for start in range(0, hidden.shape[1], size):
            chunk = slice(start, start + size)
            states, weights = hidden[:, chunk].to(dtype).contiguous(), targets.weights[:, chunk]
            final = targets.final[chunk].to(dtype)
            teacher = targets.teacher(final, _logits_in(teacher_buffer, len(final), len(head)))
            logits = _logits_in(student_buffer, weights.numel(), len(head))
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
        for gradient in gradients:
            if gradient is not None:
                gradient.mul_(scale)
        return *gradients, None, None


def distil(hidden: Tensor, head: Tensor, targets: DistillationTargets) -> Tensor:
    """Apply the draft's head, and give the weighted sum of the losses of all guesses.

    `hidden` is [guesses, tokens, hidden], and `head` is [vocabulary, hidden].
    Each loss is the KL from the target's distribution, with a share of cross-entropy on the label.
    """
    dtype = matmul_dtype(head)
    if not torch.is_grad_enabled():
        hidden, head = hidden.detach(), head.detach()
    with without_autocast(hidden.device):
        loss: Tensor = _Distil.apply(hidden, head, targets, dtype)  # type: ignore[no-untyped-call]
    return loss
