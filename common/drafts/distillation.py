"""A draft's head and its loss against the target, a chunk of tokens at a time.

Logits are by far training's largest tensors. Each chunk's gradients are taken as soon as its logits
exist, so none are kept, and none are computed twice.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..cpu.matmul import multiply_into
from .losses import Objective, TokenLosses, losses_and_gradients
from .precision import matmul_dtype, without_autocast

_CPU_CHUNK, _GPU_CHUNK = 128, 1024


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
    objective: Objective
    loss_function: Callable[[Tensor, Tensor, Tensor, Objective], TokenLosses] = losses_and_gradients


@dataclass
class ChunkHooks:
    """What an algorithm can do with each chunk while its logits exist. By default, nothing."""

    tokens_together: int = 1
    """A chunk holds a multiple of so many tokens."""

    def see_logits(self, logits: Tensor, teacher: Tensor) -> None:
        """Read logits [guesses, tokens, vocabulary], and the target's [tokens, vocabulary]."""

    def weigh(self, weights: Tensor, losses: TokenLosses) -> Tensor:
        """Give the final weights [guesses, tokens] of the chunk's losses."""
        return weights


def _logits_in(buffer: Tensor, tokens: int, vocabulary: int) -> Tensor:
    """View the start of `buffer` as logits [tokens, vocabulary].

    On a CPU the tokens are innermost in memory, where the matmul is up to twice as fast.
    """
    flat = buffer[: tokens * vocabulary]
    if buffer.is_cpu:
        return flat.view(vocabulary, tokens).T
    return flat.view(tokens, vocabulary)


@dataclass
class _Product:
    """One term hidden · headᵀ of the logits, and the gradients of its two factors.

    With G the weighted gradient of the logits:  d hidden = G · head,  d head = Gᵀ · hidden.
    """

    hidden: Tensor
    head: Tensor
    dtype: torch.dtype
    hidden_gradient: Tensor | None = field(default=None, init=False)
    head_gradient: Tensor | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        if self.hidden.requires_grad:
            self.hidden_gradient = torch.empty_like(self.hidden)
        if self.head.requires_grad:
            self.head_gradient = torch.zeros_like(self.head)
        self.head = self.head.to(self.dtype)

    def states(self, chunk: slice) -> Tensor:
        return self.hidden[:, chunk].to(self.dtype).contiguous()

    def take_gradients(self, chunk: slice, logit_gradients: Tensor, weights: Tensor) -> None:
        states = self.states(chunk)
        if self.hidden_gradient is not None:
            of_states = torch.empty_like(states)
            multiply_into(of_states.flatten(0, 1), logit_gradients, self.head)
            self.hidden_gradient[:, chunk] = of_states * weights[..., None]
        if self.head_gradient is not None:
            weighted = (states * weights[..., None]).to(self.dtype).flatten(0, 1)
            multiply_into(self.head_gradient, logit_gradients.T, weighted, add=True)


class _Distil(torch.autograd.Function):
    """The head and the loss as one operation, whose forward pass also computes the gradients."""

    @staticmethod
    def forward(
        context: Any,
        targets: DistillationTargets,
        hooks: ChunkHooks,
        dtype: torch.dtype,
        *factors: Tensor,
    ) -> Tensor:
        pairs = zip(factors[::2], factors[1::2], strict=True)
        products = [_Product(hidden, head, dtype) for hidden, head in pairs]
        head, (guesses, tokens) = products[0].head, targets.weights.shape
        size = _CPU_CHUNK
        if head.is_cuda:
            size = _GPU_CHUNK
        size += -size % hooks.tokens_together
        # Allocated once, because fresh pages cost a CPU as much as the softmax on them.
        entries = min(size, tokens) * len(head)
        student_buffer, teacher_buffer = head.new_empty(guesses * entries), head.new_empty(entries)
        loss = head.new_zeros((), dtype=torch.float32)
        for start in range(0, tokens, size):
            chunk = slice(start, start + size)
            final, weights = targets.final[chunk].to(dtype), targets.weights[:, chunk]
            teacher = targets.teacher(final, _logits_in(teacher_buffer, len(final), len(head)))
            logits = _logits_in(student_buffer, weights.numel(), len(head))
            for number, product in enumerate(products):
                states = product.states(chunk).flatten(0, 1)
                multiply_into(logits, states, product.head.T, add=number > 0)
            logits = logits.view(*weights.shape, -1)
            hooks.see_logits(logits, teacher)
            found = targets.loss_function(logits, teacher, targets.labels[chunk], targets.objective)
            weights = hooks.weigh(weights, found)
            loss += (found.losses * weights).sum()
            for product in products:
                product.take_gradients(chunk, found.gradients.flatten(0, 1), weights)
            del teacher, found
        context.gradients = [
            gradient for each in products for gradient in (each.hidden_gradient, each.head_gradient)
        ]
        return loss

    @staticmethod
    def backward(context: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        # Handed over, so that autograd keeps the head's gradient and makes no copy of it.
        gradients = context.__dict__.pop("gradients")
        for gradient in gradients:
            if gradient is not None:
                gradient.mul_(scale)
        return None, None, None, *gradients


def distil(
    products: Sequence[tuple[Tensor, Tensor]],
    targets: DistillationTargets,
    hooks: ChunkHooks | None = None,
) -> Tensor:
    """Apply the draft's head, and give the weighted sum of the losses of all guesses.

    The logits are the sum of hidden · headᵀ over `products`, of which most drafts have one.
    Each `hidden` is [guesses, tokens, width], and its `head` is [vocabulary, width].
    """
    factors = [factor for product in products for factor in product]
    dtype = matmul_dtype(factors[1])
    if not torch.is_grad_enabled():
        factors = [factor.detach() for factor in factors]
    arguments = (targets, hooks or ChunkHooks(), dtype, *factors)
    with without_autocast(factors[0].device):
        loss: Tensor = _Distil.apply(*arguments)  # type: ignore[no-untyped-call]
    return loss
