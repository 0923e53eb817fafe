"""The GPU hours of a run, from the times that its elements note. It needs no accounting."""

import time

from slurm_factory import paths
from slurm_factory.arrays import Array

from .status import RunStatus


def _seconds(notes: bytes, is_running: bool) -> float:
    """Of lines `start TIME` and `end TIME`. A start that was lost with its node has no end."""
    total, began = 0.0, None
    for word, _, at in (line.partition(b" ") for line in notes.splitlines()):
        if at.isdigit():
            total += int(at) - began if word == b"end" and began else 0
            began = int(at) if word == b"start" else None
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
