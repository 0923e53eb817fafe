"""What the launcher asks of whatever runs its jobs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from .arrays import Array
from .jobs import Job
from .paths import JobPaths

State = Literal["pending", "running", "succeeded", "failed", "cancelled"]
ALIVE = ("pending", "running")


@dataclass(frozen=True)
class Submitted:
    job_id: str
    paths: JobPaths
    elements: Array


@dataclass(frozen=True)
class Seen:
    """An element as its scheduler sees it. `time_left` is until its time limit."""

    state: State
    reason: str = ""
    time_left: str = ""
    slurm_state: str = ""


Sightings = dict[tuple[str, int], Seen]
"""By job id and array index. An element that the scheduler has forgotten is absent."""


class Executor(Protocol):
    poll_seconds: float
    """The longest pause between two looks at a run."""

    def verify(self, jobs: Sequence[Job]) -> None:
        """Raise `RefusedError` if any job would be refused."""

    def submit(
        self, jobs: Sequence[Job], secrets: Mapping[str, str], record: Callable[[Job, str], None]
    ) -> None:
        """Start all of the jobs or none. `record` learns each id as soon as there is one."""

    def poll(self, submitted: Sequence[Submitted]) -> Sightings: ...

    def recall(self, submitted: Sequence[Submitted]) -> Sightings:
        """How elements ended that `poll` no longer sees, as far as anyone remembers."""

    def cancel(self, submitted: Sequence[Submitted]) -> None: ...
