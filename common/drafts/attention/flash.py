"""The GPU's kernel: FlashAttention over all samples of a batch in one call.

It takes two private operators. The public `varlen_attn` wraps the same two, but its backward pass
cannot be given a log-sum-exp that counts further keys.
"""

import torch
from torch import Tensor

from .layout import Layout


def _by_token(heads: Tensor, layout: Layout) -> Tensor:
    """[KV heads, queries, group, ...] -> [tokens, heads, ...], zero where no query stands."""
    by_query = heads.transpose(0, 1).flatten(1, 2)
    filled = by_query.new_zeros(layout.starts[-1], *by_query.shape[1:])
    return filled.index_copy_(0, layout.device_query_indices, by_query)


def _by_query(heads: Tensor, layout: Layout, kv_heads: int) -> Tensor:
    """The inverse of `_by_token`: [tokens, heads, ...] -> [KV heads, queries, group, ...]."""
    return torch.unflatten(heads[layout.device_query_indices], 1, (kv_heads, -1)).transpose(0, 1)


def _token_first(heads: Tensor) -> Tensor:
    """[KV heads, tokens, size] -> [tokens, KV heads, size]."""
    return heads.transpose(0, 1).contiguous()


def _causal_samples(layout: Layout) -> tuple[Tensor, Tensor, int, int, float, bool]:
    """The operators' arguments `cum_seq_q`, `cum_seq_k`, `max_q`, `max_k`, dropout and causal."""
    longest = max(layout.lengths)
    return layout.device_starts, layout.device_starts, longest, longest, 0.0, True


def _window(layout: Layout) -> dict[str, int]:
    if layout.window:
        return {"window_size_left": layout.window - 1, "window_size_right": 0}
    return {}


def forward(queries: Tensor, keys: Tensor, values: Tensor, layout: Layout) -> tuple[Tensor, Tensor]:
    output, log_sum, *_ = torch.ops.aten._flash_attention_forward(
        _by_token(queries, layout),
        _token_first(keys),
        _token_first(values),
        *_causal_samples(layout),
        False,
        **_window(layout),
    )
    return _by_query(output, layout, len(keys)), _by_query(log_sum.T, layout, len(keys))


def backward(
    gradient: Tensor,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    output: Tensor,
    log_sum: Tensor,
    layout: Layout,
) -> tuple[Tensor, Tensor, Tensor]:
    d_queries, d_keys, d_values = torch.ops.aten._flash_attention_backward(
        _by_token(gradient, layout),
        _by_token(queries, layout),
        _token_first(keys),
        _token_first(values),
        _by_token(output, layout),
        _by_token(log_sum, layout).T.contiguous(),
        *_causal_samples(layout),
        # The state of a dropout that we do not use.
        torch.zeros(2, dtype=torch.uint64, device=keys.device),
        torch.empty(0, device=keys.device),
        **_window(layout),
    )
    d_queries = _by_query(d_queries, layout, len(keys))
    return d_queries, d_keys.transpose(0, 1), d_values.transpose(0, 1)
