"""The state of one array element, from its files and from what its scheduler says."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from slurm_factory.executors import ALIVE, Seen, State
from slurm_factory.paths import JobPaths


@dataclass(frozen=True)
class Element:
    index: int
    state: State
    log: str
    reason: str = ""
    time_left: str = ""
    progress: dict[str, Any] = field(default_factory=dict)
    slurm_state: str = ""
    """Of an element that failed, while Slurm remembers it."""
    started: bool = False


def _ending(exit_file: bytes | None, started: bool, seen: Seen | None) -> Seen:
    status, _, reason = (exit_file or b"").decode(errors="replace").strip().partition(" ")
    if status == "0":
        return Seen("succeeded")
    if reason == "withdrawn":
        return Seen("cancelled")
    if seen and (seen.state != "failed" or seen.reason or not status):
        return seen
    # The batch shell cannot tell a cancel from a kill for memory. The scheduler can.
    if reason == "cancelled":
        if seen:
            return Seen("failed", "killed")
        return Seen("cancelled")
    if status:
        return Seen("failed", reason or f"exit status {status}")
    if started:
        return Seen("failed", "killed")
    return Seen("cancelled")


def element_of(job: JobPaths, index: int, seen: Seen | None, files: Mapping[str, bytes]) -> Element:
    """A live scheduler wins over an old exit file, since it may have requeued the element."""
    exit_file = files.get(job.state(index, "exit"))
    started = job.state(index, "started") in files
    ending = _ending(exit_file, started, seen)
    try:
        progress = json.loads(files.get(job.state(index, "progress"), b"{}"))
    except ValueError:
        progress = {}
    log, slurm_state = job.log(index), seen.slurm_state if seen else ""
    return Element(
        index, ending.state, log, ending.reason, ending.time_left, progress, slurm_state, started
    )


def state_of(elements: list[Element]) -> State:
    states = {element.state for element in elements}
    if "elsewhere" in states:
        return "elsewhere"
    if states & set(ALIVE):
        if states == {"pending"}:
            return "pending"
        return "running"
    endings: tuple[State, ...] = ("failed", "cancelled", "succeeded")
    return next((state for state in endings if state in states), "cancelled")
