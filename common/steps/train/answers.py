"""A draft's acceptance on stored answers, counted as a server would count it."""

import itertools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ...data.held_out import HeldOut, count_steps
from ...data.names import INPUT_IDS
from ...data.samples import Batch
from ...drafts.protocol import Draft

_DEPTH = 8


def _answers(mask: Tensor) -> Iterator[slice]:
    start = 0
    for supervised, run in itertools.groupby(mask.tolist()):
        end = start + len(list(run))
        if supervised:
            yield slice(start, end)
        start = end


def _per_sample(draft: Draft, batch: Batch, depth: int) -> Iterator[tuple[Tensor, ...]]:
    """Each sample's ids, loss mask and accepted counts, on the host."""
    tensors = (batch.tensors[INPUT_IDS], batch.loss_mask, draft.accepted(batch, depth))
    return zip(*(tensor.cpu().split(batch.lengths) for tensor in tensors), strict=True)


def step_counts(draft: Draft, batch: Batch) -> Tensor:
    """[2, draft length]: `count_steps`, summed over every answer of the batch."""
    counts = [
        count_steps(accepted[answer].tolist(), draft.length)
        for _, mask, accepted in _per_sample(draft, batch, draft.length)
        for answer in _answers(mask)
    ]
    return torch.tensor(counts).sum(0)


def first_answers(draft: Draft, batch: Batch) -> Sequence[HeldOut]:
    """Of the samples that have a prompt."""
    found = []
    for ids, mask, accepted in _per_sample(draft, batch, max(_DEPTH, draft.length)):
        answer = next(_answers(mask))
        if prompt := ids[: answer.start].tolist():
            runs = accepted[answer].tolist()
            found.append(HeldOut(prompt, len(runs), *count_steps(runs, draft.length), runs))
    return found
