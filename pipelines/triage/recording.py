"""What a run shows about its model, as entries for `outcomes.json`."""

import os
from collections.abc import Iterator
from typing import Any

from common.engines.table import ENGINES
from common.failures.catalogue import STAGES

from ..findings import CommandError
from ..runs.outcome import read_outcome
from ..runs.plan import Plan
from ..runs.status import RunStatus
from ..runs.tasks import PlannedTask
from ..stored_review import review_run
from .diagnosis import Diagnosis
from .outcomes import Outcome


def model_of(plan: Plan) -> str | None:
    """Its Hub id. Of a folder only the name, since the record is shared and the path is not."""
    block = plan.recipe.top.model
    if block and block.id:
        return block.id
    names = (target.name.removeprefix("/hf-local/") for target in plan.targets.values())
    return next((os.path.basename(n.rstrip("/")) if os.path.isabs(n) else n for n in names), None)


def algorithm_of(plan: Plan) -> str:
    trainers = (task for task in plan.tasks if task.step_name == "train")
    return next((task.algorithm for task in trainers if task.algorithm), "eagle3")


def _hardware(plan: Plan, task: PlannedTask, results: dict[str, Any]) -> str | None:
    """Only the benchmark sees its hardware. Another task's is known from there or the profile."""
    local = plan.destination.executor == "local"
    if results and (local or task.step_name == "bench"):
        return str(results["hardware"])
    gpus, kind = task.source.slurm.gpus, plan.recipe.profile.gpu_type
    return None if local else f"{gpus} × {kind or 'GPU'}" if gpus else "CPU"


def outcomes_of(status: RunStatus, diagnosis: Diagnosis) -> Iterator[Outcome]:
    """A cancel, and what only follows from an earlier failure, say nothing about the model."""
    run, plan = status.run, review_run(status.run).plan
    model = run.record.target or (plan and model_of(plan))
    if not status.ended:
        raise CommandError("the run has not ended; record it when it has")
    if plan is None or not model:
        raise CommandError("the run names no model, so there is nothing to record")
    results = read_outcome(run).results or {}
    level = "rehearsal" if results.get("rehearsal") else run.record.mode
    planned = {task.name: task for task in plan.tasks}
    for task in status.tasks:
        failed = task is diagnosis.task and task.state == "failed"
        if task.record.step not in STAGES or not (failed or task.state in ("succeeded", "partial")):
            continue
        engine = plan.engine(planned[task.record.name])
        draft = results.get("methods", {}).get("draft") if task.record.step == "bench" else None
        yield Outcome.model_validate(
            {
                "model": model,
                "algorithm": algorithm_of(plan),
                "stage": task.record.step,
                "level": level,
                "cause": diagnosis.case.cause if failed else None,
                "date": task.record.attempts[-1].submitted,
                "run": os.path.basename(run.folder),
                "engine": engine and ENGINES[engine].name,
                "hardware": _hardware(plan, planned[task.record.name], results),
                "acceptance_length": round(draft["acceptance_length"], 3)
                if draft and level == "run"
                else None,
            }
        )
