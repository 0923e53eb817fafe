"""The class behind `import draftline`."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..drafts.protocol import module_of
from ..drafts.table import ALGORITHMS
from ..errors import StepError, did_you_mean
from ..formats.atomic import publishing
from ..formats.names import INPUT_IDS
from ..samples.batch import Batch
from ..targets.config import TargetShape
from ..targets.shards import Shards
from ..targets.target import Target
from ..targets.weights import TargetWeights
from ..training.evaluation import acceptance_counts
from .inputs import batch_of, live_tensors

_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Acceptance:
    """How well the draft guesses the target's greedy tokens."""

    length: float
    """Tokens gained per verification step, the target's own included."""
    by_position: list[float]
    """For each drafted token, the share of the verification steps that accept it."""
    steps: int
    """The verification steps that these are measured on."""


class Companion(nn.Module):
    """A draft for a transformers model that is being trained. Its parameters are the draft's."""

    def __init__(
        self,
        target: Any,
        algorithm: str = "eagle3",
        *,
        start_from: str | os.PathLike[str] | None = None,
        token_counts: Tensor | None = None,
        options: Mapping[str, Any] | None = None,
        measure_every: int = 10,
        seed: int = 0,
    ) -> None:
        super().__init__()
        if algorithm not in ALGORITHMS:
            advice = did_you_mean(algorithm, list(ALGORITHMS), f"use {', '.join(ALGORITHMS)}")
            raise StepError("bad-argument", f"there is no algorithm {algorithm}: {advice}")
        entry, shape = ALGORITHMS[algorithm], TargetShape.of(target.config.to_dict())
        # In a tuple, or it would be a submodule, and its parameters would be ours.
        self._target, self._roles, self._shape = (target,), entry.target_weights, shape
        self._source = None
        if target.name_or_path:
            self._source = Target(target.name_or_path)
        self._measure_every, self._seed, self._calls = measure_every, seed, 0
        self.acceptance: Acceptance | None = None
        given, weights = dict(options or {}), self._weights(_CPU)
        if "mtp" in self._roles and self._source and shape.family.holds_its_head:
            # transformers does not load these.
            weights.tensors.update(Shards(self._source).head())
        if token_counts is None:
            own_size = getattr(entry.options(), "draft_vocab_size", None)
            if own_size:
                given.setdefault("draft_vocab_size", shape.vocab_size)
            if (given.get("draft_vocab_size") or shape.vocab_size) < shape.vocab_size:
                raise StepError("bad-argument", "a smaller draft_vocab_size needs token_counts")
        counts = torch.zeros(shape.vocab_size, dtype=torch.int64)
        if token_counts is not None:
            counts[: len(token_counts)] = token_counts
        module, settings = module_of(entry), entry.options.model_validate(given)
        with self._own_randomness():
            if start_from:
                self.draft = module.reopen(settings, weights, Target(str(start_from)).folder())
            else:
                layers = entry.layers(shape.layers, shape.kv_layers)
                self.draft = module.create(settings, weights, layers, counts)
        if self.draft.needs_priming:
            raise StepError(
                "bad-argument",
                "these options fit a new draft to data, which only the train step can do: "
                "train one there, and give it as start_from",
            )
        self.to(target.device)
        # DDP would copy over the target's tensors, which some buffers share.
        self._ddp_params_and_buffers_to_ignore = [
            name
            for name, _ in self.named_buffers(remove_duplicate=False)
            if name not in self.state_dict()
        ]

    def _weights(self, device: torch.device) -> TargetWeights:
        tensors = live_tensors(self._target[0], self._shape, self._roles, device)
        return TargetWeights(self._shape, tensors, self._source)

    @contextmanager
    def _own_randomness(self) -> Iterator[None]:
        """Use a random state of our own, so that the caller's dropout and data order stay put."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(hash((self._seed, self._calls)) % 2**63)
            yield

    @contextmanager
    def _running(
        self, output: Any, input_ids: Tensor, masks: tuple[Tensor, Tensor | None, Tensor | None]
    ) -> Iterator[Batch]:
        """Take over the target's present weights, and give its output as a batch, in autocast."""
        device, layers = next(self.parameters()).device, self.draft.layers
        weights = self._weights(device)
        self.draft.follow(weights)
        batch = batch_of(getattr(output, "hidden_states", output), layers, input_ids, masks, device)
        is_half = weights.tensors["head"].element_size() == 2
        if is_half:
            dtype = torch.bfloat16
        else:
            dtype = torch.float32
        for name in batch.tensors.keys() - {INPUT_IDS}:
            batch.tensors[name] = batch.tensors[name].to(dtype)
        with self._own_randomness(), torch.autocast(device.type, dtype, enabled=is_half):
            yield batch

    @torch.no_grad()
    def _measure(self, batch: Batch) -> Acceptance:
        if not batch.loss_mask.any():
            return Acceptance(1.0, [0.0] * self.draft.length, 0)
        right, reached = acceptance_counts(self.draft, batch).tolist()
        rates = [accepted / max(reached[0], 1) for accepted in right]
        return Acceptance(1 + sum(rates), rates, reached[0])

    def forward(
        self,
        output: Any,
        input_ids: Tensor,
        loss_mask: Tensor,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
    ) -> Tensor:
        """The draft's loss per answer token. No gradient of it reaches the target.

        `output` is the target's, with hidden states. The others are [batch, tokens], unshifted,
        and `loss_mask` marks the answers.
        """
        with self._running(output, input_ids, (loss_mask, attention_mask, position_ids)) as batch:
            if self._measure_every and self._calls % self._measure_every == 0:
                self.acceptance = self._measure(batch)
            self._calls += 1
            return self.draft.loss(batch) / max(int(batch.loss_mask.sum()), 1)

    def measure(
        self,
        output: Any,
        input_ids: Tensor,
        loss_mask: Tensor,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
    ) -> Acceptance:
        """Measure acceptance. On the target's own greedy answers, a server would give the same."""
        with self._running(output, input_ids, (loss_mask, attention_mask, position_ids)) as batch:
            return self._measure(batch)

    def weights(self, dtype: torch.dtype = torch.bfloat16) -> dict[str, Tensor]:
        """Copy the weights, under the export's names, for an engine that loads them as it runs."""
        stored = self.draft.stored(self.draft.state_dict(), dtype)
        return {name: tensor.clone() for name, tensor in stored.items()}

    def export(
        self,
        folder: str | os.PathLike[str],
        dtype: torch.dtype = torch.bfloat16,
        checkpoint: str | os.PathLike[str] | None = None,
    ) -> None:
        """Write a new folder that vLLM loads.

        A target's own head is part of its checkpoint, so it needs `checkpoint`: the target as it
        is now, saved.
        """
        path = Path(folder)
        if path.exists() and any(path.iterdir()):
            raise StepError("wrong-input", f"{path} already holds files")
        source = None
        if checkpoint:
            source = Target(os.path.abspath(checkpoint))
        self.draft.follow(replace(self._weights(next(self.parameters()).device), source=source))
        with publishing(path) as temporary:
            temporary.mkdir()
            weights = {name: tensor.cpu() for name, tensor in self.draft.state_dict().items()}
            self.draft.export(temporary, weights, dtype)
