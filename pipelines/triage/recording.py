"""What a run shows about its model, as entries for `outcomes.json`."""

import os
from collections.abc import Iterator

from common.engines.table import ENGINES
from common.failures.catalogue import STAGES
from common.formats.results import Results

from ..findings import CommandError
from ..plan.plan import Plan
from ..plan.tasks import PlannedTask
from ..runs.outcome import read_outcome
from ..runs.status import RunStatus
from ..runs.stored_recipe import review_run
from .diagnosis import Diagnosis
from .outcomes import StageOutcome


def algorithm_of(plan: Plan) -> str:
    trainers = (task for task in plan.tasks if task.makes("draft"))
    return next((task.algorithm for task in trainers if task.algorithm), "eagle3")


def _hardware(plan: Plan, task: PlannedTask, results: Results | None) -> str | None:
    """Only the benchmark sees its hardware. Another task's is known from there or the profile."""
    local = plan.destination.executor == "local"
    if results and (local or task.makes("benchmark")):
        return results.hardware
    gpus, kind = task.source.slurm.gpus, plan.recipe.profile.gpu_type
    if local:
        return None
    return f"{gpus} × {kind or 'GPU'}" if gpus else "CPU"


def outcomes_of(status: RunStatus, diagnosis: Diagnosis) -> Iterator[StageOutcome]:
    """A cancel, and what only follows from an earlier failure, say nothing about the model."""
    run, plan = status.run, review_run(status.run).plan
    model = run.record.target or (plan and plan.public_model)
    if not status.ended:
        raise CommandError("the run has not ended; record it when it has")
    if plan is None or not model:
        raise CommandError("the run names no model, so there is nothing to record")
    results = read_outcome(run).results
    level = "rehearsal" if results and results.rehearsal else run.record.mode
    planned = {task.name: task for task in plan.tasks}
    for task in status.tasks:
        failed = task is diagnosis.task and task.state == "failed"
        if task.record.step not in STAGES or not (failed or task.state in ("succeeded", "partial")):
            continue
        engine = plan.engine(planned[task.record.name])
        draft = results.draft if results and task.record.output("benchmark") else None
        yield StageOutcome.model_validate(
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
                "acceptance_length": round(draft.acceptance_length, 3)
                if draft and level == "run"
                else None,
            }
        )
