"""Training-time test: from every anchor at once, run the draft as it runs when drafting.

At step s, the anchor at position t takes token t+1+s and its own last output, stands at position
t+s, and predicts token t+2+s. It sees the first step's keys up to t, and its own later keys.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from ...data.names import INPUT_IDS
from ...data.samples import Batch, send
from ...errors import StepError
from .model import Eagle3Model


@dataclass(frozen=True)
class Anchors:
    """The rows of a batch that some loss depends on. Worked out on the host, without a sync."""

    rows: Tensor
    """[anchors]"""
    per_sample: list[int]
    predicted: Tensor
    """[steps, anchors]: the row of the token that each step predicts."""
    supervised: Tensor
    """[steps, anchors]: whether that token exists in the anchor's sample, and carries loss."""

    @classmethod
    def of(cls, batch: Batch, steps: int) -> "Anchors":
        ahead = torch.arange(2, steps + 2)[:, None]
        after = batch.tokens_after()
        predicted = torch.arange(len(after)) + torch.minimum(ahead, after)
        supervised = batch.loss_mask[predicted] & (ahead <= after)
        needed = supervised.any(0)
        per_sample = [int(part.sum()) for part in needed.split(batch.lengths)]
        rows = needed.nonzero()[:, 0]
        return cls(rows, per_sample, predicted[:, rows], supervised[:, rows])


def check_alignment() -> None:
    """A mask that is off by one keeps its count of tokens, and shows only as a weaker draft."""
    mask = torch.tensor([False, False, False, True, True, False])
    anchors = Anchors.of(Batch({}, [len(mask)], mask, [{}]), steps=2)
    trained = [anchors.rows[step].tolist() for step in anchors.supervised]
    if trained != [[1, 2], [0, 1]]:
        raise StepError(
            "mask-misaligned", f"the loss mask is not shifted with the labels: {trained}"
        )


def _attend(queries: Tensor, keys: list[Tensor], values: list[Tensor], positions: Tensor) -> Tensor:
    """Within one sample. The first of `keys` covers all its tokens, the others its anchors."""
    context = torch.arange(keys[0].shape[-2], device=positions.device) <= positions[:, None]
    own = torch.eye(len(positions), dtype=torch.bool, device=positions.device)
    mask = torch.cat([context, *[own] * (len(keys) - 1)], dim=1)
    # The fused GPU kernel that takes a mask does not take grouped heads.
    groups = len(queries) // len(keys[0])
    key, value = (torch.cat(x, dim=-2).repeat_interleave(groups, dim=0) for x in (keys, values))
    return functional.scaled_dot_product_attention(queries[None], key[None], value[None], mask)[0]


def _attend_per_sample(
    queries: Tensor,
    history: list[tuple[Tensor, Tensor]],
    positions: Tensor,
    lengths: list[int],
    anchors: list[int],
) -> Tensor:
    sizes = [lengths, *[anchors] * (len(history) - 1)]
    keys = [key.split(size, -2) for (key, _), size in zip(history, sizes, strict=True)]
    values = [value.split(size, -2) for (_, value), size in zip(history, sizes, strict=True)]
    samples = zip(queries.split(anchors, -2), positions.split(anchors), strict=True)
    attended = [
        _attend(query, [key[n] for key in keys], [value[n] for value in values], at)
        for n, (query, at) in enumerate(samples)
        if anchors[n]
    ]
    return torch.cat(attended, dim=-2) if attended else queries


def unroll(model: Eagle3Model, batch: Batch, anchors: Anchors) -> Iterator[Tensor]:
    """Each step's output [anchors, hidden]."""
    tokens = batch.tensors[INPUT_IDS]
    rows, predicted = send(anchors.rows, tokens.device), send(anchors.predicted, tokens.device)
    positions = send(batch.positions(), tokens.device)
    hidden = model.fuse(batch.tensors)
    # A sample's last row gets its neighbour's token here, and no anchor reaches that far.
    inputs = model.attention_input(tokens.roll(-1), hidden)
    history = [model.keys_and_values(inputs, positions)]
    hidden, inputs, positions = (x.index_select(0, rows) for x in (hidden, inputs, positions))
    for step in range(len(predicted)):
        if step:
            inputs = model.attention_input(tokens[predicted[step - 1]], hidden)
            history.append(model.keys_and_values(inputs, positions + step))
        queries = model.queries(inputs, positions + step)
        attended = _attend_per_sample(
            queries, history, positions, batch.lengths, anchors.per_sample
        )
        hidden = model.finish(hidden, attended)
        yield hidden
