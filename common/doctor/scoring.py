"""Score a draft on stored answers, as it is or with some of its settings changed."""

import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from ..drafts.distilled_draft import DistilledDraft
from ..drafts.network import RotaryDraftNetwork
from ..formats.names import layer_name
from ..samples.batch import Batch, Sample
from ..training.evaluation import acceptance_counts

# A change counts if it lowers the loss by this share, and by so many standard errors.
_LEAST_SHARE, _LEAST_ERRORS = 0.005, 3.0
# Other answers count if the draft gets this many times as many tokens accepted in them.
_LEAST_RATIO = 1.3


@dataclass(frozen=True)
class Changes:
    """How a trial differs from the draft as it is stored."""

    config: Mapping[str, Any] = field(default_factory=dict)
    layers: Sequence[int] | None = None
    """The layers whose states it gets in place of its own, in this order."""
    embedding: Tensor | None = None
    head: Tensor | None = None

    def with_config(self, **fields: Any) -> "Changes":
        return replace(self, config={**self.config, **fields})


@dataclass(frozen=True)
class AcceptedCounts:
    """By answer: the drafted tokens that were accepted, and the verification steps."""

    accepted: list[int]
    steps: list[int]

    @property
    def length(self) -> float:
        return 1 + sum(self.accepted) / sum(self.steps)

    @property
    def _variance(self) -> float:
        """Of `length`, which is a ratio of two sums over independent answers."""
        rate, count = self.length - 1, len(self.steps)
        residuals = [a - rate * steps for a, steps in zip(self.accepted, self.steps, strict=True)]
        return statistics.variance(residuals) * count / sum(self.steps) ** 2

    def is_far_above(self, other: "AcceptedCounts") -> bool:
        """By a wide margin, and by more than two standard errors."""
        is_wide = self.length - 1 >= _LEAST_RATIO * (other.length - 1)
        error = math.sqrt(self._variance + other._variance)
        return is_wide and self.length - other.length > 2 * error


def is_lower(losses: Sequence[float], others: Sequence[float]) -> bool:
    """Whether the losses of some answers are below `others` for the same answers, beyond chance."""
    gains = [other - loss for loss, other in zip(losses, others, strict=True)]
    if not all(map(math.isfinite, gains)):
        return False
    mean, error = statistics.mean(gains), statistics.stdev(gains) / math.sqrt(len(gains))
    return mean > max(_LEAST_SHARE * statistics.mean(others), _LEAST_ERRORS * error)


class Scorer:
    """A draft that is teacher-forced, as in training.

    Its loss tells a mismatch apart long before its acceptance does, since every token counts.
    """

    def __init__(self, draft: DistilledDraft, device: torch.device) -> None:
        self.draft, self._device = draft.to(device).eval(), device

    @contextmanager
    def _changed(self, changes: Changes) -> Iterator[None]:
        model = self.draft.model
        embedding, head = model.embedding, model.head.data
        before = {}
        if isinstance(model, RotaryDraftNetwork):
            before = model.config.keys_named(*changes.config)
            model.reconfigure(**changes.config)
        if changes.embedding is not None:
            model.embedding = changes.embedding.to(self._device)
        if changes.head is not None:
            model.head.data = changes.head.to(head)
        is_gpu = self._device.type == "cuda"
        try:
            with torch.no_grad(), torch.autocast(self._device.type, torch.bfloat16, is_gpu):
                yield
        finally:
            model.embedding, model.head.data = embedding, head
            if isinstance(model, RotaryDraftNetwork):
                model.reconfigure(**before)

    def _batch(self, sample: Sample, changes: Changes) -> Batch:
        given = zip(self.draft.layers, changes.layers or self.draft.layers, strict=True)
        states = {layer_name(own): sample.tensors[layer_name(other)] for own, other in given}
        return Batch.of([Sample(sample.tensors | states)]).to(self._device)

    def losses(self, samples: Sequence[Sample], changes: Changes) -> list[float]:
        """By sample, for each token of its answer."""
        with self._changed(changes):
            batches = (self._batch(sample, changes) for sample in samples)
            return [float(self.draft.loss(each)) / int(each.loss_mask.sum()) for each in batches]

    def acceptance(self, samples: Sequence[Sample], changes: Changes) -> AcceptedCounts:
        with self._changed(changes):
            counts = [acceptance_counts(self.draft, self._batch(s, changes)) for s in samples]
        # Every step reaches the first drafted position.
        return AcceptedCounts([int(c[0].sum()) for c in counts], [int(c[1, 0]) for c in counts])
