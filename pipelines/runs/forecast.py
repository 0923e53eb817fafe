"""From a trial's measured rates to the full run's time, disk and array sizes."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from common.data.manifest import FILE

from .run import Run
from .status import RunStatus, TaskStatus

# Of a time limit. The rest is for the warning, and for error in these figures.
_USABLE = 0.8


@dataclass(frozen=True)
class Forecast:
    task: str
    step: str
    loading_seconds: float
    working_seconds: float
    """If one element did all of it."""
    elements: int
    """In the recipe's array."""
    limit_seconds: int | None
    disk_gb: float | None
    shardable: bool

    @property
    def seconds(self) -> float:
        return self.loading_seconds + self.working_seconds / self.elements

    @property
    def pieces(self) -> int | None:
        """The array's size, or the starts of a single job, that fit the limit. None: none do."""
        room = _USABLE * (self.limit_seconds or math.inf) - self.loading_seconds
        return max(math.ceil(self.working_seconds / room), 1) if room > 0 else None


def _facts(run: Run, task: TaskStatus) -> dict[str, Any]:
    path = f"{task.record.writes[0].path}/{FILE}"
    return dict(json.loads(run.site.read("/", [path]).get(path, b'{"facts": {}}'))["facts"])


def _growth(task: TaskStatus, full: dict[str, Any], facts: dict[str, Any], data: float) -> float:
    """How many times the trial's work the full task has. `data` is that factor for the samples."""
    if task.record.step == "train":
        if steps := full["training.max_steps"]:
            return float(steps / task.work["done"])
        tokens = facts["supervised_tokens"] * data * full["training.num_train_epochs"]
        return float(tokens / task.work["tokens"])
    if task.record.step == "bench":
        longer = full["output_length"] / task.record.content["output_length"]
        return float(full["num_requests"] / facts["prompts"] * longer)
    return data


def forecasts(status: RunStatus) -> Iterator[Forecast]:
    run, data = status.run, 1.0
    for task in status.tasks:
        full, record = run.record.full_run.get(task.record.name), task.record
        if full is None or task.state != "succeeded" or not task.work:
            continue
        facts, progress = _facts(run, task), task.elements[0].progress
        if "rows_available" in facts:
            data = facts["rows_available"] / facts["rows"]
        stored = sum(run.site.sizes("/", [f"{record.writes[0].path}/part-*"]).values())
        yield Forecast(
            task=record.name,
            step=str(record.step),
            loading_seconds=progress["loading_seconds"],
            working_seconds=progress["working_seconds"] * _growth(task, full, facts, data),
            elements=full["elements"],
            limit_seconds=full["limit_seconds"],
            disk_gb=stored * data / 1e9 if record.shardable else None,
            shardable=record.shardable,
        )
