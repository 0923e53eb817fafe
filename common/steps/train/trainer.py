"""The training loop. It knows a draft by its protocol, and samples by their source."""

import json
import math
import time
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...data.atomic import publishing
from ...data.samples import Batch, EveryToken, Source
from ...drafts.protocol import Draft
from ...errors import StepError, StopRequestedError
from ..job import Job
from .answers import step_counts
from .checkpoints import Checkpoints, Position
from .options import TrainingGroup
from .order import Row, RowOrder, pack
from .team import Team

METRICS = "metrics.jsonl"
_EVALUATIONS = 8


def learning_rate(options: TrainingGroup, step: float, steps: int) -> float:
    """For the step that follows `step` finished ones."""
    warmup = min(1000, steps // 20) if options.warmup_steps is None else options.warmup_steps
    if step < warmup:
        return options.learning_rate * min((step + 1) / warmup, 1)
    return options.learning_rate * (steps - step) / (steps - warmup)


class Trainer:
    def __init__(
        self,
        draft: Draft,
        source: Source,
        samples: tuple[list[int], list[int]],
        options: TrainingGroup,
        team: Team,
        job: Job,
    ) -> None:
        self._source, self._options, self._team, self._job = source, options, team, job
        self._taught = source if options.answer_only_loss else EveryToken(source)
        lengths, row_length = source.index.lengths, options.training_seq_len
        self._order = RowOrder(samples[0], lengths, row_length, options.seed)
        self._held_out = pack(samples[1], lengths, row_length)
        self._draft = draft
        self._model = team.spread(draft)
        self._optimizer = torch.optim.AdamW(
            draft.parameters(), betas=(0.9, 0.95), weight_decay=options.weight_decay, fused=True
        )
        self.checkpoints = Checkpoints(
            Path(options.output_dir), options.save_total_limit, team.leads
        )
        self.position: Position = self.checkpoints.restore(self._model, self._optimizer)
        self._rows_per_step = (
            team.size * options.per_device_train_batch_size * options.gradient_accumulation_steps
        )
        self._last_row, self.steps = self._extent()
        self.position.first_plan = self.position.first_plan or self.steps
        self._losses: list[Tensor] = []
        self._saved_at = time.monotonic()

    def _extent(self) -> tuple[int, int]:
        """The rows and steps at which training ends. A resume may bring more or fewer GPUs."""
        at, steps = self.position, self._options.max_steps
        if steps:
            return at.rows + (steps - at.step) * self._rows_per_step, steps
        rows = self._order.rows_in(self._options.num_train_epochs)
        return rows, at.step + math.ceil((rows - at.rows) / self._rows_per_step)

    def run(self) -> None:
        self._team.say(f"starting at step {self.position.step} of {self.steps}")
        self._job.progress.plan("steps", self.steps, done=self.position.step)
        self._job.progress.begin("working")
        while self.position.step < self.steps:
            self._step()
            self._after_step()
        self._write_metrics()
        self._job.progress.update(self.steps, now=True)

    def _batch(self, source: Source, rows: Sequence[Row]) -> Batch:
        samples = source.read([number for row in rows for number in row])
        return Batch.of(samples).to(self._team.device)

    def _step(self) -> None:
        at, team, options = self.position, self._team, self._options
        end = min(at.rows + self._rows_per_step, self._last_row)
        rows = [self._order.row(position) for position in range(at.rows, end)]
        # The mean is over the tokens of all ranks, which every rank can count from the index.
        tokens = sum(self._taught.index.supervised[number] for row in rows for number in row)
        torch.manual_seed(hash((options.seed, at.step, team.rank)) % 2**63)
        total = torch.zeros((), device=team.device)
        size, own = options.per_device_train_batch_size, rows[team.rank :: team.size]
        passes = math.ceil(len(rows) / team.size / size)
        for number in range(passes):
            chosen = own[number * size : (number + 1) * size]
            last = number == passes - 1
            with nullcontext() if last else team.accelerator.no_sync(self._model):
                # A rank that a short last step leaves idle must still join the reduction.
                batch = self._batch(self._taught, chosen or rows[:1])
                with team.accelerator.autocast():
                    loss = self._model(batch) * (bool(chosen) / tokens)
                team.accelerator.backward(loss * team.size)
            total += loss.detach()
        torch.nn.utils.clip_grad_norm_(self._draft.parameters(), options.max_grad_norm)
        # By the share of the work that is done, so that another global batch makes no jump.
        done = at.step if options.max_steps else at.rows / self._last_row * at.first_plan
        for group in self._optimizer.param_groups:
            group["lr"] = learning_rate(options, done, at.first_plan)
        self._optimizer.step()
        self._optimizer.zero_grad()
        self._losses.append(total)
        at.step, at.rows, at.tokens = at.step + 1, end, at.tokens + tokens

    def _is_due(self, interval: int) -> bool:
        step = self.position.step
        return step == self.steps or (interval > 0 and step % interval == 0)

    def _after_step(self) -> None:
        options = self._options
        self._job.progress.update(self.position.step, tokens=self.position.tokens)
        late = time.monotonic() - self._saved_at > options.save_minutes * 60
        late, stop = self._team.any(late, self._job.told_to_stop)
        interval = options.ar_validate_steps
        evaluate = self._is_due(
            math.ceil(self.steps / _EVALUATIONS) if interval is None else interval
        )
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
            self.checkpoints.save(self._model, self._optimizer, self.position)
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
        loss, rate = sum(losses) / len(losses), self._optimizer.param_groups[0]["lr"]
        self._record({"loss": loss, "learning_rate": rate, "tokens": self.position.tokens})
        self._job.progress.update(loss=round(loss, 3))
        self._team.say(f"step {step} of {self.steps}: loss {loss:.4f}")

    @torch.no_grad()
    def _evaluate(self) -> bool:
        """Whether this is the best draft so far."""
        team, at = self._team, self.position
        own = self._held_out[team.rank :: team.size]
        sums = []
        with team.whole(self._draft), team.accelerator.autocast():
            for row in own or self._held_out[:1]:
                batch = self._batch(self._source, [row])
                counts = step_counts(self._draft, batch).to(team.device)
                sums.append((self._draft.loss(batch), counts))
                self._job.progress.update()
        loss, counts = (
            team.sum(torch.stack(x).sum(0) * bool(own)) for x in zip(*sums, strict=True)
        )
        tokens = sum(self._source.index.supervised[n] for row in self._held_out for n in row)
        if not math.isfinite(loss):
            raise StepError(
                "loss-not-finite", f"the held-out loss is {float(loss)} at step {at.step}"
            )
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
        self._team.accelerator.log(scalars, step=self.position.step)

    def _write_metrics(self) -> None:
        if self._team.leads:
            with publishing(Path(self._options.output_dir) / METRICS) as path:
                path.write_text("".join(json.dumps(line) + "\n" for line in self.position.history))
