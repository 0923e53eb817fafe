"""What a run shows about its model, as entries for `outcomes.json`."""

import os
from collections.abc import Iterator

from common.engines.table import ENGINES
from common.failures.catalogue import STAGES
from common.formats.results import Results

from ..findings import CommandError
from ..plan.plan import Plan
from ..plan.preparing import preparing_name
from ..plan.tasks import PlannedTask
from ..runs.outcome import read_outcome
from ..runs.status import RunStatus
from ..runs.stored_recipe import review_run
from .diagnosis import Diagnosis
from .outcomes import StageOutcome


def algorithm_of(plan: Plan) -> str:
    """The algorithm that a plan trains. One that trains nothing is filed under EAGLE3."""
    for task in plan.tasks:
        if task.makes("draft") and task.algorithm:
            return task.algorithm
    return "eagle3"


def _hardware(plan: Plan, task: PlannedTask, results: Results | None) -> str | None:
    """What a task ran on: what the benchmark saw, or else what the task asked of Slurm."""
    is_local = plan.destination.executor == "local"
    if results and (is_local or task.makes("benchmark")):
        return results.hardware
    if is_local:
        return None
    gpus = task.source.slurm.gpus
    if not gpus:
        return "CPU"
    return f"{gpus} × {plan.recipe.profile.gpu_type or 'GPU'}"


def outcomes_of(status: RunStatus, diagnosis: Diagnosis) -> Iterator[StageOutcome]:
    """The outcome of each stage that succeeded, and of the first that failed.

    A cancel, and what only follows from an earlier failure, say nothing about the model.
    """
    run, plan = status.run, review_run(status.run).plan
    model = run.record.target or (plan and plan.public_model)
    if not status.ended:
        raise CommandError("the run has not ended; record it when it has")
    if plan is None or not model:
        raise CommandError("the run names no model, so there is nothing to record")
    results = read_outcome(run).results
    level = run.record.mode
    if results and results.rehearsal:
        level = "rehearsal"
    planned = {task.name: task for task in plan.tasks}
    failed_job = None
    if diagnosis.task and diagnosis.task.state == "failed":
        failed_job = diagnosis.task.record.name
    for task in status.tasks:
        # A fault that shows while its prompts are prepared is the task's own.
        failed = failed_job in (task.record.name, preparing_name(task.record.name))
        succeeded = task.state in ("succeeded", "partial")
        if task.record.step not in STAGES or not (failed or succeeded):
            continue
        entry: dict[str, object] = {
            "model": model,
            "algorithm": algorithm_of(plan),
            "stage": task.record.step,
            "level": level,
            "date": task.record.attempts[-1].submitted,
            "run": os.path.basename(run.folder),
            "hardware": _hardware(plan, planned[task.record.name], results),
        }
        if failed:
            entry["cause"] = diagnosis.case.cause
        engine = plan.engine(planned[task.record.name])
        if engine:
            entry["engine"] = ENGINES[engine].name
        if level == "run" and task.record.output("benchmark") and results and results.draft:
            entry["acceptance_length"] = round(results.draft.acceptance_length, 3)
        yield StageOutcome.model_validate(entry)
