"""The kernel that runs anywhere: plain fp32 matmuls, for a block of queries at a time."""

import bisect
import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from .layout import Layout

_CPU_BLOCK, _GPU_BLOCK = 64, 512


def _scores(queries: Tensor, keys: Tensor, layout: Layout) -> Iterator[tuple[slice, slice, Tensor]]:
    """Yield the masked attention scores, for one block of queries after another.

    Each item is the slice of the block's queries, the slice of the keys that any of them sees,
    and the scores [KV heads, block × group, keys]. A block never spans two samples.
    """
    indices = layout.query_indices.tolist()
    block_size = _CPU_BLOCK
    if queries.is_cuda:
        block_size = _GPU_BLOCK
    key_indices = torch.arange(keys.shape[1], device=keys.device)
    for start, end in itertools.pairwise(layout.starts):
        last = bisect.bisect_left(indices, end)
        for first in range(bisect.bisect_left(indices, start), last, block_size):
            block = slice(first, min(first + block_size, last))
            first_key = start
            if layout.window:
                first_key = max(start, indices[first] - layout.window + 1)
            seen = slice(first_key, indices[block.stop - 1] + 1)
            scaled = queries[:, block] * queries.shape[-1] ** -0.5
            scores = scaled.flatten(1, 2) @ keys[:, seen].mT

            # Only the keys from the block's first query on can lie in a query's future.
            own_indices = layout.device_query_indices[block, None, None]
            is_future = key_indices[indices[first] : seen.stop] > own_indices
            by_query = scores.unflatten(1, scaled.shape[1:3])  # [KV heads, block, group, keys]
            by_query[..., indices[first] - first_key :].masked_fill_(is_future, -torch.inf)
            if layout.window:
                is_too_old = key_indices[seen] <= own_indices - layout.window
                by_query.masked_fill_(is_too_old, -torch.inf)
            yield block, seen, scores


def forward(queries: Tensor, keys: Tensor, values: Tensor, layout: Layout) -> tuple[Tensor, Tensor]:
    """Causal attention within each sample. Gives the output, and the log-sum-exp of the scores."""
    queries, keys, values = queries.float(), keys.float(), values.float()
    output, log_sum = queries.new_empty(queries.shape), queries.new_empty(queries.shape[:-1])
    for block, seen, scores in _scores(queries, keys, layout):
        highest = scores.amax(-1, keepdim=True)
        total = scores.sub_(highest).exp_().sum(-1, keepdim=True)
        output[:, block] = (scores @ values[:, seen]).div_(total).view_as(output[:, block])
        log_sum[:, block] = (highest + total.log()).view_as(log_sum[:, block])
    return output, log_sum


def backward(
    gradient: Tensor,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    output: Tensor,
    log_sum: Tensor,
    layout: Layout,
) -> tuple[Tensor, Tensor, Tensor]:
    """The backward pass of FlashAttention (Dao et al. 2022), with the shapes of `layout.Kernel`.

    With the scores S = scale · Q·Kᵀ, P = exp(S - log_sum), and the gradient dO of the output O:

        dV = Pᵀ · dO        dS = P ∘ (dO · Vᵀ - delta), where delta = Σ dO ∘ O over the head
        dQ = scale · dS · K        dK = scale · dSᵀ · Q
    """
    gradient, queries, keys, values = (x.float() for x in (gradient, queries, keys, values))
    d_queries, d_keys, d_values = (x.new_zeros(x.shape) for x in (queries, keys, values))
    delta = torch.linalg.vecdot(gradient, output.float())
    scale = queries.shape[-1] ** -0.5
    for block, seen, scores in _scores(queries, keys, layout):
        probabilities = scores.sub_(log_sum[:, block].flatten(1)[..., None]).exp_()
        d_output = gradient[:, block].flatten(1, 2)
        d_values[:, seen] += probabilities.mT @ d_output
        d_scores = d_output @ values[:, seen].mT
        d_scores.sub_(delta[:, block].flatten(1)[..., None]).mul_(probabilities)
        d_queries[:, block] = (d_scores @ keys[:, seen]).view_as(d_queries[:, block])
        d_keys[:, seen] += d_scores.mT @ queries[:, block].flatten(1, 2)
    return d_queries.mul_(scale), d_keys.mul_(scale), d_values
