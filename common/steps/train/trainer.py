"""The training loop. It knows a draft by its protocol, and samples by their feed."""

import json
import math
import time
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from ...data.atomic import publishing
from ...data.samples import Batch
from ...drafts.protocol import Draft
from ...errors import StepError, StopRequestedError
from ..job import Job
from .answers import step_counts
from .checkpoints import Checkpoints, Position
from .feed import Feed
from .optimizers import optimizers_of, share_of_rate
from .options import TrainingGroup, default_rate
from .order import RowOrder, pack
from .passes import Pass, Plan
from .split import Split
from .team import Team

METRICS = "metrics.jsonl"
_MOST_EVALUATIONS, _EVALUATED_SHARE = 8, 0.04
# Times the loss of an untrained draft: what a finished draft may have, and what no spike reaches.
_DIVERGED_AT_THE_END, _DIVERGED_ON_THE_WAY = 1.5, 1000
# Their root mean square. That of a trained transformer is below 1.
_LARGEST_WEIGHTS = 10


def _noisy(state: Tensor, share: float) -> Tensor:
    """state [tokens, hidden]. Relative to each token, because sizes differ a hundredfold."""
    size = state.norm(dim=-1, keepdim=True) * state.shape[-1] ** -0.5
    return torch.addcmul(state, torch.randn_like(state), size, value=share)


class Trainer:
    def __init__(
        self,
        draft: Draft,
        feed: Feed,
        samples: Split,
        options: TrainingGroup,
        team: Team,
        job: Job,
    ) -> None:
        self._feed, self._options, self._team, self._job = feed, options, team, job
        index, row_length = feed.index, options.training_seq_len
        self._plan = Plan(
            RowOrder(samples.training, index.lengths, row_length, options.seed),
            index if options.answer_only_loss else replace(index, supervised=index.lengths),
            team.size,
            options.per_device_train_batch_size,
            options.gradient_accumulation_steps,
        )
        self._held_out = pack(samples.validation, index.lengths, row_length)
        self._draft, self._rate = draft, options.learning_rate or default_rate(feed.hidden_size)
        self._model = team.spread(draft)
        self._optimizers = optimizers_of(draft, options)
        self.checkpoints = Checkpoints(
            Path(options.output_dir), options.save_total_limit, team.leads
        )
        self.position: Position = self.checkpoints.restore(self._model, self._optimizers)
        self._last_row, self.steps = self._extent()
        self.position.first_plan = self.position.first_plan or self.steps
        self._losses: list[Tensor] = []
        self._saved_at = time.monotonic()

    def _extent(self) -> tuple[int, int]:
        """The rows and steps at which training ends. A resume may bring more or fewer GPUs."""
        at, steps = self.position, self._options.max_steps
        if steps:
            return at.rows + (steps - at.step) * self._plan.rows_per_step, steps
        rows = self._plan.order.rows_in(self._options.num_train_epochs)
        return rows, at.step + math.ceil((rows - at.rows) / self._plan.rows_per_step)

    def run(self) -> None:
        self._team.say(f"starting at step {self.position.step} of {self.steps}")
        self._job.progress.plan("steps", self.steps, done=self.position.step)
        self._job.progress.begin("working")
        passes = self._plan.passes(self._team.rank, self.position.rows, self._last_row)
        batches = self._feed.ahead(passes, with_prompts=not self._options.answer_only_loss)
        while self.position.step < self.steps:
            self._step(batches)
            self._after_step()
        self._write_metrics()
        self._job.progress.update(self.steps, now=True)

    def _learn(self, order: Pass, batch: Batch) -> Tensor:
        """Adds to the gradients. Gives this pass's share of the step's loss."""
        team, options = self._team, self._options
        for name in self._draft.reads if options.state_noise else ():
            batch.tensors[name] = _noisy(batch.tensors[name], options.state_noise)
        with nullcontext() if order.is_last else team.accelerator.no_sync(self._model):
            with team.accelerator.autocast():
                loss: Tensor = self._model(batch) * order.weight
            # The ranks' gradients are averaged, and the weight already counts all their tokens.
            team.accelerator.backward(loss * team.size)
        return loss.detach()

    def _step(self, batches: Iterator[tuple[Pass, Batch]]) -> None:
        at, options = self.position, self._options
        torch.manual_seed(hash((options.seed, at.step, self._team.rank)) % 2**63)
        total = torch.zeros((), device=self._team.device)
        for order, batch in batches:
            total += self._learn(order, batch)
            if order.is_last:
                break
        torch.nn.utils.clip_grad_norm_(self._draft.parameters(), options.max_grad_norm)
        # By the share of the work that is done, so that another global batch makes no jump.
        done = at.step if options.max_steps else at.rows / self._last_row * at.first_plan
        for optimizer in self._optimizers:
            optimizer.param_groups[0]["lr"] = self._rate * share_of_rate(
                options, done, at.first_plan
            )
            optimizer.step()
            optimizer.zero_grad()
        self._losses.append(total)
        at.step, at.rows, at.tokens = at.step + 1, order.step_end, at.tokens + order.step_tokens

    def _is_due(self, interval: int) -> bool:
        step = self.position.step
        return step == self.steps or (interval > 0 and step % interval == 0)

    def _evaluation_steps(self) -> int:
        """A held-out row costs nearly as much as one that trains."""
        if self._options.ar_validate_steps is not None:
            return self._options.ar_validate_steps
        affordable = int(self._last_row * _EVALUATED_SHARE / len(self._held_out))
        return math.ceil(self.steps / min(max(affordable, 1), _MOST_EVALUATIONS))

    def _after_step(self) -> None:
        options = self._options
        self._job.progress.update(self.position.step, tokens=self.position.tokens)
        late = time.monotonic() - self._saved_at > options.save_minutes * 60
        late, stop = self._team.any(late, self._job.told_to_stop)
        evaluate = self._is_due(self._evaluation_steps())
        save = late or stop or self._is_due(options.save_steps)
        # Logging reads the loss, so no checkpoint is written after a NaN.
        if (
            save
            or evaluate
            or self._is_due(options.logging_steps or min(100, self.steps // 100 or 1))
        ):
            self._log_loss()
        improved = evaluate and self._evaluate()
        if save or improved:
            self.checkpoints.save(self._model, self._optimizers, self.position)
            self._write_metrics()
            self._job.note_saved()
            # A rank that left before the first has written would take that one down with it.
            self._team.any(False)
            self._saved_at = time.monotonic()
        if stop and self.position.step < self.steps:
            raise StopRequestedError

    def _log_loss(self) -> None:
        step = self.position.step
        losses = self._team.sum(torch.stack(self._losses)).tolist()
        self._losses = []
        for at, value in enumerate(losses, step - len(losses) + 1):
            if not math.isfinite(value):
                raise StepError(
                    "loss-not-finite",
                    f"the loss is {value} at step {at}. Lower training.learning_rate.",
                )
        if step == len(losses):
            self.position.first_loss = losses[0]
        loss, rate = sum(losses) / len(losses), self._optimizers[0].param_groups[0]["lr"]
        self._check_divergence("loss", loss, _DIVERGED_ON_THE_WAY)
        self._check_weights()
        self._record({"loss": loss, "learning_rate": rate, "tokens": self.position.tokens})
        self._job.progress.update(loss=round(loss, 3))
        self._team.say(f"step {step} of {self.steps}: loss {loss:.4f}")

    def _check_divergence(self, name: str, loss: float, factor: float) -> None:
        """A weak draft is for the benchmark's gate to judge. This one has become worse than it
        began, and worse than guessing among all tokens."""
        first = self.position.first_loss
        if first is not None and loss > factor * max(first, math.log(self._feed.vocabulary_size)):
            raise StepError(
                "loss-diverged",
                f"training has diverged: the {name} is {loss:.4g} at step {self.position.step}, "
                f"and the first step's was {first:.4g}. Lower training.learning_rate from "
                f"{self._rate:g}.",
            )

    def _check_weights(self) -> None:
        """Huge weights overflow inside a norm, which then gives zeros, and a harmless loss."""
        weights = [weight.detach() for weight in self._draft.parameters() if weight.requires_grad]
        norm = torch.nn.utils.get_total_norm(weights)
        if isinstance(norm, DTensor):
            norm = norm.full_tensor()
        size = float(norm) / math.sqrt(sum(weight.numel() for weight in weights))
        if size > _LARGEST_WEIGHTS:
            raise StepError(
                "loss-diverged",
                f"training has diverged: at step {self.position.step}, the weights have grown to "
                f"about {size:.3g}. Lower training.learning_rate from {self._rate:g}.",
            )

    @torch.no_grad()
    def _evaluate(self) -> bool:
        """Whether this is the best draft so far."""
        team, at = self._team, self.position
        own = self._held_out[team.rank :: team.size]
        sums = []
        with team.whole(self._draft), team.accelerator.autocast():
            for row in own or self._held_out[:1]:
                batch = self._feed.batch(row)
                counts = step_counts(self._draft, batch).to(team.device)
                sums.append((self._draft.loss(batch), counts))
                self._job.progress.update()
        loss, counts = (
            team.sum(torch.stack(x).sum(0) * bool(own)) for x in zip(*sums, strict=True)
        )
        tokens = sum(self._feed.index.supervised[n] for row in self._held_out for n in row)
        if not math.isfinite(loss):
            raise StepError(
                "loss-not-finite", f"the held-out loss is {float(loss)} at step {at.step}"
            )
        if at.step == self.steps:
            self._check_divergence("held-out loss", float(loss) / tokens, _DIVERGED_AT_THE_END)
        right, reached = counts.tolist()
        rates = [accepted / max(reached[0], 1) for accepted in right]
        score = 1 + sum(rates)
        self._record(
            {
                "held_out_loss": float(loss) / tokens,
                "acceptance_length": score,
                "acceptance_by_position": rates,
            }
        )
        team.say(f"step {at.step}: held-out acceptance {' '.join(f'{r:.3f}' for r in rates)}")
        if score >= at.best_score:
            at.best_step, at.best_score = at.step, score
        return at.best_step == at.step

    def _record(self, figures: dict[str, Any]) -> None:
        self.position.history.append({"step": self.position.step} | figures)
        scalars = {name: value for name, value in figures.items() if not isinstance(value, list)}
        for position, rate in enumerate(figures.get("acceptance_by_position", ()), 1):
            scalars[f"acceptance_at_{position}"] = rate
        self._team.accelerator.log(scalars, step=self.position.step)

    def _write_metrics(self) -> None:
        if self._team.leads:
            with publishing(Path(self._options.output_dir) / METRICS) as path:
                path.write_text("".join(json.dumps(line) + "\n" for line in self.position.history))
