"""The state of a run and its GPU hours, from its folder and from what the scheduler says."""

import json
import os
import time
from collections import Counter
from dataclasses import dataclass
from typing import Any, Literal

from common.formats import manifest
from common.formats.parts import finished_share, part_numbers
from slurm_factory import paths
from slurm_factory.arrays import Array
from slurm_factory.executors import ALIVE, Sightings, State, Submitted

from .elements import Element, element_of, state_of
from .record import TaskRecord
from .run import Run

TaskState = State | Literal["partial", "skipped"]


@dataclass
class TaskStatus:
    record: TaskRecord
    elements: list[Element]
    state: TaskState
    used: bool = False
    """Whether a later stage has begun on its unfinished output."""

    @property
    def reason(self) -> str:
        if self.state == "partial":
            wanted = "failed"
        else:
            wanted = self.state
        return next((e.reason for e in self.elements if e.state == wanted and e.reason), "")

    @property
    def work(self) -> dict[str, Any]:
        """The elements' progress, added up. Empty until a step reports."""
        reports = [element.progress for element in self.elements if element.progress.get("unit")]
        if not reports:
            return {}
        figures: Counter[str] = Counter()
        for report in reports:
            figures.update(report["figures"])
        running = [e.progress for e in self.elements if e.state == "running"]
        estimates = [r["seconds_left"] for r in running if r.get("seconds_left") is not None]
        return {
            "unit": reports[0]["unit"],
            "done": sum(report["done"] for report in reports),
            "total": max(report["total"] for report in reports),
            "seconds_left": max(estimates, default=None),
            **figures,
        }

    def to_json(self) -> dict[str, Any]:
        attempts = self.record.attempts
        return {
            "name": self.record.name,
            "state": self.state,
            "job_id": attempts[-1].job_id if attempts else None,
            "attempts": len(attempts),
            "step": self.record.step,
            "reason": self.reason,
            "elements": {"total": len(self.elements)} | Counter(e.state for e in self.elements),
            "time_left": next((e.time_left for e in self.elements if e.time_left), None),
            "work": self.work,
        }


@dataclass(frozen=True)
class RunStatus:
    run: Run
    preflight: list[TaskStatus]
    tasks: list[TaskStatus]
    alive: list[Submitted]
    """The jobs that the scheduler still holds, even if only to tidy up."""

    @property
    def state(self) -> TaskState:
        states = {task.state for task in self.preflight + self.tasks}
        if states & set(ALIVE):
            if states <= {"pending", "skipped"}:
                return "pending"
            return "running"
        order: tuple[TaskState, ...] = ("failed", "cancelled", "partial", "succeeded")
        return next((state for state in order if state in states), "skipped")

    @property
    def ended(self) -> bool:
        return self.state not in ALIVE

    @property
    def exit_status(self) -> int:
        return int(self.state in ("failed", "cancelled"))

    def to_json(self) -> dict[str, Any]:
        return {
            "run": str(self.run.home),
            "state": self.state,
            "tasks": [task.to_json() for task in self.tasks],
            "preflight": [check.to_json() for check in self.preflight],
            "mode": self.run.record.mode,
            "executor": self.run.record.executor,
            "host": self.run.ssh and self.run.ssh.host,
            "folder": self.run.folder,
        }


def has_begun(run: Run, task: TaskRecord) -> bool:
    """Whether a step has claimed an output folder."""
    return bool(run.site.sizes("/", [f"{output.path}/{manifest.FILE}" for output in task.writes]))


def _finished_share(run: Run, task: TaskRecord) -> float:
    folder = task.writes[0].path
    content = run.site.read("/", [f"{folder}/{manifest.FILE}"])
    if not content:
        return 0.0
    stored = json.loads(content.popitem()[1])
    planned = manifest.Manifest("conversations", {}, stored["parts"], stored["facts"])
    names = map(os.path.basename, run.site.sizes("/", [f"{folder}/part-*"]))
    return finished_share(planned, part_numbers(names))


def _mark_partial(run: Run, task: TaskStatus, later: list[TaskStatus]) -> None:
    """An unfinished task is partial if the chain went on with what it wrote, or is about to."""
    if task.state not in ("failed", "cancelled") or not task.record.shardable:
        return
    readers = [other for other in later if task.record.feeds(other.record)]
    task.used = any(has_begun(run, reader.record) for reader in readers)
    needs = [r.record.min_share for r in readers if r.record.min_share and r.state in ALIVE]
    if task.used or (needs and _finished_share(run, task.record) >= max(needs)):
        task.state = "partial"


def _sightings(run: Run, jobs: list[Submitted]) -> tuple[Sightings, dict[str, bytes]]:
    """The scheduler first: an element that ends between the two looks has left its exit file."""
    seen = run.executor.poll(jobs)
    kinds = ("started", "exit", "progress")
    files = run.site.read(run.folder, [f"{paths.STATE}/*.{kind}" for kind in kinds])
    forgotten = [
        job
        for job in jobs
        if any(
            (job.job_id, index) not in seen and files.get(job.paths.state(index, "exit")) != b"0\n"
            for index in job.elements.indices
        )
    ]
    return (run.executor.recall(forgotten) if forgotten else {}) | seen, files


def read_status(run: Run) -> RunStatus:
    records = run.record.preflight + run.record.tasks
    deciding = [record.deciding_attempts() for record in records]
    jobs = {
        (record.name, number): record.submission(attempt)
        for record, attempts in zip(records, deciding, strict=True)
        for number, attempt in {a.number: a for a in attempts.values()}.items()
    }
    seen, files = _sightings(run, list(jobs.values()))
    tasks = []
    for record, attempts in zip(records, deciding, strict=True):
        elements = [
            element_of(jobs[record.name, a.number], index, seen.get((a.job_id, index)), files)
            for index, a in attempts.items()
        ]
        tasks.append(
            TaskStatus(record, elements, "skipped" if record.skipped else state_of(elements))
        )
    for number, task in enumerate(tasks):
        _mark_partial(run, task, tasks[number + 1 :])
    live = {job_id for (job_id, _), element in seen.items() if element.state in ALIVE}
    checks = len(run.record.preflight)
    return RunStatus(
        run, tasks[:checks], tasks[checks:], [j for j in jobs.values() if j.job_id in live]
    )


def _seconds(notes: bytes, is_running: bool) -> float:
    """Of lines `start TIME` and `end TIME`. A start that was lost with its node has no end."""
    total, began = 0.0, None
    for word, _, at in (line.partition(b" ") for line in notes.splitlines()):
        if at.isdigit():
            total += int(at) - began if word == b"end" and began else 0
            began = None
            if word == b"start":
                began = int(at)
    return total + (max(time.time() - began, 0) if began and is_running else 0)


def gpu_hours(status: RunStatus) -> float:
    run, total = status.run, 0.0
    notes = run.site.read(run.folder, [f"{paths.STATE}/*.started"])
    for task in status.preflight + status.tasks:
        running = {element.log for element in task.elements if element.state == "running"}
        for attempt in task.record.attempts:
            own = paths.JobPaths(task.record.name, attempt.number)
            for index in Array.parse(attempt.elements).indices:
                noted = notes.get(own.state(index, "started"), b"")
                total += attempt.gpus * _seconds(noted, own.log(index) in running)
    return total / 3600
