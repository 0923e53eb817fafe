"""Decide what a resume submits, and which finished work new settings make obsolete."""

import json
from dataclasses import dataclass, field

from common.data.manifest import FILE
from slurm_factory.arrays import Array

from ..findings import CommandError
from .elements import state_of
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
    stale_folders: list[str] = field(default_factory=list)
    left_partial: list[str] = field(default_factory=list)


def _was_moved(run: Run, old: object, new: object) -> bool:
    """Whether the folder `new` holds what `old` held. The step still checks its settings."""
    if not all(isinstance(path, str) and path.startswith("/") for path in (old, new)):
        return False
    found = run.site.read("/", [f"{old}/{FILE}", f"{new}/{FILE}"])
    return f"{new}/{FILE}" in found and len(set(found.values())) == 1


def _changes(run: Run, old: TaskStatus, new: TaskRecord) -> str:
    if old.record.step != new.step:
        return "it runs another script"
    # Of an unfinished script, other variables are taken for a repair, not for other work.
    if new.step is None and _has_succeeded(old) and old.record.environment != new.environment:
        return "its environment changes"
    return "; ".join(
        f"{name} changes from {json.dumps(value)} to {json.dumps(new.content[name])}"
        for name, value in old.record.content.items()
        if new.content.get(name, value) != value and not _was_moved(run, value, new.content[name])
    )


def _has_succeeded(status: TaskStatus) -> bool:
    """Also of a task that has been skipped since."""
    return state_of(status.elements) == "succeeded"


def _unfinished(status: TaskStatus, array: Array) -> Array:
    """Another array shares the work out differently, so all of it runs, and skips what is done."""
    if [element.index for element in status.elements] != list(array.indices):
        return array
    return array.only(element.index for element in status.elements if element.state != "succeeded")


def _stale_input(task: TaskRecord, rerun: list[TaskRecord], redone: set[str]) -> str:
    for earlier in rerun:
        # A step that works part by part takes added parts in its stride.
        if earlier.feeds(task) and (earlier.name in redone or not task.shardable):
            return f"its input from {earlier.name} changes"
        # What a user's own script reads and writes is not known.
        if earlier.name in redone and None in (task.step, earlier.step):
            return f"it follows {earlier.name}, which is done again"
    return ""


class _Planner:
    """Goes through the tasks in order, since what is done again makes later work stale."""

    def __init__(self, run: Run, record: RunRecord, complete: bool) -> None:
        self._run, self._complete = run, complete
        self.resumption = Resumption(record)
        self._rerun: list[TaskRecord] = []
        self._redone: set[str] = set()

    def _redo(self, task: TaskRecord, old: TaskStatus, reason: str) -> None:
        self._redone.add(task.name)
        task.redo_from = self.resumption.record.attempt
        # Only its own: a new path may be another run's.
        kept = [output for output in old.record.writes if output in task.writes]
        own = task.model_copy(update={"writes": kept})
        if has_begun(self._run, own) or (task.step is None and _has_succeeded(old)):
            self.resumption.obsolete[task.name] = reason
            self.resumption.stale_folders += [output.path for output in kept]

    def _elements(self, task: TaskRecord, old: TaskStatus, array: Array) -> Array:
        task.attempts, task.redo_from = old.record.attempts, old.record.redo_from
        if _has_succeeded(old) and not _changes(self._run, old, task):
            # Of the files as it read them.
            task.digests = old.record.digests
        is_reused = task.skipped and task.name in self._run.record.reused
        if is_reused and (change := _changes(self._run, old, task)):
            said = f"{task.name} is reused from another run, and {change}"
            raise CommandError(f"{said}. Start a new run instead, with --from")
        if task.skipped:
            task.content, task.environment = old.record.content, old.record.environment
        reason = _changes(self._run, old, task) or _stale_input(task, self._rerun, self._redone)
        if reason:
            self._redo(task, old, reason)
        fed = any(earlier.feeds(task) for earlier in self._rerun)
        if reason or fed or task.gates != old.record.gates:
            return array
        if old.used and not self._complete:
            self.resumption.left_partial.append(task.name)
        elif not _has_succeeded(old):
            return _unfinished(old, array)
        return array.only(())

    def add(self, task: TaskRecord, old: TaskStatus | None, array: Array) -> None:
        elements = self._elements(task, old, array) if old else array
        if elements.indices and not task.skipped:
            self.resumption.elements[task.name] = elements
        if task.name in self.resumption.elements or task.name in self._redone:
            self._rerun.append(task)


def plan_resume(status: RunStatus, plan: Plan, complete: bool) -> Resumption:
    run, before = status.run, {task.record.name: task for task in status.tasks}
    kept = {"created", "versions", "recipe_file", "job_name", "mode", "target", "full_run"}
    kept |= {"owner", "reused", "is_cleaned", "cleaned"}
    record = run_record(plan).model_copy(update={key: getattr(run.record, key) for key in kept})
    planner = _Planner(run, record, complete)
    for task, planned in zip(record.tasks, plan.tasks, strict=True):
        planner.add(task, before.get(task.name), Array.parse(planned.source.slurm.array))
    sources = filter(None, (run.other(reused.run) for reused in record.reused.values()))
    cleaned = {path for each in (run, *sources) for path in each.record.cleaned}
    for task in (task for task in record.tasks if task.name in planner.resumption.elements):
        if gone := [path for path in task.reads if path in cleaned]:
            raise CommandError(f"{task.name} reads {gone[0]}, which was cleaned away; launch anew")
    return planner.resumption


def set_aside(run: Run, resumption: Resumption) -> list[str]:
    """Rename obsolete outputs. Deleting them is left to the user. Gives their new names."""
    moved = []
    # Later stages first: if this is cut short, no output is left whose input is gone.
    for folder in reversed(resumption.stale_folders):
        if run.site.sizes("/", [f"{folder}/{FILE}"]):
            moved.append(f"{folder}.before-attempt-{resumption.record.attempt}")
            run.site.move(folder, moved[-1])
    return moved
