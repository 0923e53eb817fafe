"""Decide what a resume submits, and which finished work new settings make obsolete."""

import json
from dataclasses import dataclass, field

from slurm_factory.arrays import Array

from .plan import Plan
from .record import RunRecord, TaskRecord
from .run import Run
from .status import RunStatus, TaskStatus, has_begun
from .submit import run_record


@dataclass
class Resumption:
    record: RunRecord
    elements: dict[str, Array] = field(default_factory=dict)
    """By task: what to submit."""
    obsolete: dict[str, str] = field(default_factory=dict)
    """By task: why its finished work must be done again."""
    left_partial: list[str] = field(default_factory=list)


def _changes(old: TaskRecord, new: TaskRecord) -> str:
    if old.step != new.step:
        return "it runs another script"
    return "; ".join(
        f"{name} changes from {json.dumps(value)} to {json.dumps(new.content[name])}"
        for name, value in old.content.items()
        if new.content.get(name, value) != value
    )


def _unfinished(status: TaskStatus | None, array: Array) -> Array:
    """Another array shares the work out differently, so all of it runs, and skips what is done."""
    if status is None or [element.index for element in status.elements] != list(array.indices):
        return array
    return array.only(element.index for element in status.elements if element.state != "succeeded")


def _stale_input(task: TaskRecord, rerun: list[TaskRecord], redone: set[str]) -> str:
    for earlier in rerun:
        # A step that works part by part takes added parts in its stride.
        if earlier.feeds(task) and (earlier.name in redone or not task.shardable):
            return f"its input from {earlier.name} changes"
        if earlier.name in redone and task.step is None:
            return f"it follows {earlier.name}, which is done again"
    return ""


def plan_resume(status: RunStatus, plan: Plan, complete: bool) -> Resumption:
    run, before = status.run, {task.record.name: task for task in status.tasks}
    kept = {"created", "versions", "recipe_file", "job_name", "mode", "full_run"}
    record = run_record(plan).model_copy(update=run.record.model_dump(include=kept))
    resumption = Resumption(record)
    rerun: list[TaskRecord] = []
    redone: set[str] = set()
    for task, planned in zip(record.tasks, plan.tasks, strict=True):
        old, array = before.get(task.name), Array.parse(planned.source.slurm.array)
        if old:
            task.attempts, task.redo_from = old.record.attempts, old.record.redo_from
        if task.skipped:
            task.content = old.record.content if old else task.content
            continue
        reason = (_changes(old.record, task) if old else "") or _stale_input(task, rerun, redone)
        fed = any(earlier.feeds(task) for earlier in rerun)
        if reason:
            redone.add(task.name)
            task.redo_from = record.attempt
            if old and (has_begun(run, task) or (task.step is None and old.state == "succeeded")):
                resumption.obsolete[task.name] = reason
        elif old and old.used and not (complete or fed):
            resumption.left_partial.append(task.name)
            continue
        elif old and old.state == "succeeded" and not fed:
            continue
        rerun.append(task)
        elements = array if reason or fed else _unfinished(old, array)
        if elements.indices:
            resumption.elements[task.name] = elements
    return resumption


def set_aside(run: Run, resumption: Resumption) -> list[str]:
    """Rename obsolete outputs. Deleting them is left to the user. Gives their new names."""
    moved = []
    tasks = [task for task in resumption.record.tasks if task.name in resumption.obsolete]
    # Later stages first: if this is cut short, no output is left whose input is gone.
    for output in (output for task in reversed(tasks) for output in task.writes):
        if run.site.sizes("/", [f"{output.path}/manifest.json"]):
            moved.append(f"{output.path}.before-attempt-{resumption.record.attempt}")
            run.site.move(output.path, moved[-1])
    return moved
