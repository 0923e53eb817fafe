"""A draft's acceptance on stored answers, counted as a server would count it."""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from ..drafts.distilled_draft import in_chunks
from ..drafts.protocol import Draft
from ..formats.held_out import HeldOut, count_steps
from ..formats.names import FINAL, INPUT_IDS
from ..samples.batch import Batch
from ..targets.teacher import TargetHead

_DEPTH = 8
# The tokens of a stretch. Two leave no room for a drafted one, and rounding ends a long replay.
_LEAST_TOKENS, _MOST_TOKENS = 3, 64


def _answers(mask: Tensor) -> Iterator[slice]:
    """The slices of `mask` [tokens] in which it is true throughout."""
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


def acceptance_counts(draft: Draft, batch: Batch) -> Tensor:
    """Count verification steps over all answers of the batch, as [2, draft length].

    For each depth: the steps that accept its guess, and the steps that reach it.
    """
    counts = [
        count_steps(accepted[answer].tolist(), draft.length)
        for _, mask, accepted in _per_sample(draft, batch, draft.length)
        for answer in _answers(mask)
    ]
    return torch.tensor(counts).sum(0)


def greedy_stretches(draft: Draft, head: TargetHead, batch: Batch, most: int) -> list[HeldOut]:
    """The longest runs of answer tokens that are each the target's best, in a batch of one sample.

    Only along such a run does greedy decoding meet the text that the trainer measured on. In a
    greedy answer it is all of it. Of a long run this takes the end, where rope matters most.
    """
    [(ids, mask, accepted)] = _per_sample(draft, batch, max(_DEPTH, draft.length))
    indices = mask[1:].nonzero()[:, 0]
    final = batch.tensors[FINAL]
    best = in_chunks(lambda states: head(states).argmax(-1), final[indices.to(final.device)])
    is_greedy = torch.zeros_like(mask)
    is_greedy[indices + 1] = best.cpu() == ids[indices + 1]

    found = []
    for run in sorted(_answers(is_greedy), key=lambda run: run.start - run.stop)[:most]:
        start = max(run.start, run.stop - _MOST_TOKENS)
        counts = accepted[start : run.stop].tolist()
        if len(counts) >= _LEAST_TOKENS:
            steps = count_steps(counts, draft.length)
            found.append(HeldOut(ids[:start].tolist(), len(counts), *steps, counts))
    return found
