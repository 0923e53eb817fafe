"""Each query attends to its sample's context, and to a few keys that are its own alone.

One softmax over both would need a dense mask. Here a kernel does the causal part, and the own keys
are merged in by the log-sum-exp of its scores.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.linalg import vecdot

from ..precision import without_autocast
from .choice import kernel_for
from .layout import Layout


def _own_scores(queries: Tensor, keys: Tensor) -> Tensor:
    """Score each query against its own key, giving [KV heads, queries, group]."""
    scores: Tensor = vecdot(queries.float(), keys.float()[:, :, None]) * queries.shape[-1] ** -0.5
    return scores


class _Merged(torch.autograd.Function):
    """Attention over the context, into which each query's own keys are merged one by one.

    Shapes are as for a `Kernel`. `own` alternates keys and values [KV heads, queries, size]. For an
    own key with the score s and the value v, given the output o and the log-sum-exp L so far:

        L' = log(exp(L) + exp(s))        p = exp(s - L')        o' = o + p · (v - o)

    Backward, with the final L and o:  dv = p · do,  ds = p · do·(v - o).
    """

    @staticmethod
    def forward(
        context: Any, layout: Layout, queries: Tensor, keys: Tensor, values: Tensor, *own: Tensor
    ) -> Tensor:
        kernel = kernel_for(queries.device, queries.dtype, queries.shape[-1], bool(layout.window))
        output, log_sum = kernel.forward(queries, keys, values, layout)
        for own_keys, own_values in zip(own[::2], own[1::2], strict=True):
            scores = _own_scores(queries, own_keys)
            log_sum = torch.logaddexp(log_sum, scores)
            probability = (scores - log_sum).exp()[..., None]
            output = output.float().lerp_(own_values.float()[:, :, None], probability)
        # Laid out by query, so that the projection after it shares this tensor and keeps no copy.
        output = output.transpose(0, 1).to(queries.dtype).contiguous().transpose(0, 1)
        context.save_for_backward(queries, keys, values, output, log_sum, *own)
        context.layout, context.kernel = layout, kernel
        return output

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        queries, keys, values, output, log_sum, *own = context.saved_tensors
        d_queries, *d_others = context.kernel.backward(
            gradient, queries, keys, values, output, log_sum, context.layout
        )
        gradient, scale = gradient.float(), queries.shape[-1] ** -0.5
        for own_keys, own_values in zip(own[::2], own[1::2], strict=True):
            probability = (_own_scores(queries, own_keys) - log_sum).exp()
            d_probability = vecdot(gradient, own_values.float()[:, :, None] - output)
            d_scores = (probability * d_probability * scale)[..., None]
            d_queries = d_queries.float().addcmul_(d_scores, own_keys[:, :, None])
            d_others += [(d_scores * queries).sum(2), (probability[..., None] * gradient).sum(2)]
        return None, d_queries, *d_others


def attend(
    queries: Tensor,
    context: tuple[Tensor, Tensor],
    own: Sequence[tuple[Tensor, Tensor]],
    layout: Layout,
) -> Tensor:
    """Attend to the context and to each query's own keys, under one softmax.

    `queries` and the result are [heads, queries, size]. `context` holds keys and values
    [KV heads, tokens, size]. Each pair in `own` holds one more key and value for every query,
    [KV heads, queries, size].
    """
    grouped = torch.unflatten(queries, 0, (len(context[0]), -1)).transpose(1, 2)
    arguments = (layout, grouped, *context, *itertools.chain(*own))
    with without_autocast(queries.device):
        output: Tensor = _Merged.apply(*arguments)  # type: ignore[no-untyped-call]
    return output.transpose(0, 1).flatten(1, 2).transpose(0, 1)
