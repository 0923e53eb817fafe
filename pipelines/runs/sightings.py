"""What the schedulers say of many runs' elements, in one question to each."""

import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from slurm_factory import paths
from slurm_factory.errors import SiteError
from slurm_factory.executors import Executor, Seen, Sightings, Submitted

from .record import Attempt
from .run import Run
from .submitting import is_submitting

SUBMITTING = "submitting"
_STATE_FILES = [f"{paths.STATE}/*.{kind}" for kind in ("started", "exit", "progress")]


@dataclass
class Look:
    """One look at a run: its jobs, what the scheduler says of them, and their own files."""

    run: Run
    attempts: dict[paths.JobPaths, Attempt] = field(default_factory=dict)
    jobs: dict[paths.JobPaths, Submitted] = field(default_factory=dict)
    """Those that this cluster can be asked about."""
    is_submitting: bool = False
    seen: Sightings = field(default_factory=dict)
    files: dict[str, bytes] = field(default_factory=dict)
    error: Exception | None = None

    def sighting(self, job: paths.JobPaths, index: int) -> Seen | None:
        attempt, has_ended = self.attempts[job], job.state(index, "exit") in self.files
        if job in self.jobs:
            if not self.jobs[job].job_id and self.is_submitting and not has_ended:
                return Seen("pending", SUBMITTING)
            return self.seen.get((self.jobs[job].job_id, index))
        # A resume came only once all earlier jobs had ended.
        is_over = (
            attempt.number < self.run.record.attempt or paths.ended(attempt.number) in self.files
        )
        if has_ended or is_over:
            return None
        return Seen("elsewhere", f"on the cluster {attempt.cluster}")

    @property
    def forgotten(self) -> list[Submitted]:
        """The jobs with an element of which neither the queue nor a success tells."""
        return [
            job
            for job in self.jobs.values()
            if any(
                (job.job_id, index) not in self.seen
                and self.files.get(job.paths.state(index, "exit")) != b"0\n"
                for index in job.elements.indices
            )
        ]


def _find_jobs(executor: Executor, looks: Sequence[Look]) -> None:
    """A job with no id may have been taken by a scheduler whose answer was lost."""
    ids = None
    for look in looks:
        record = look.run.record
        for task in record.preflight + record.tasks:
            for attempt in {a.number: a for a in task.deciding_attempts().values()}.values():
                job = task.submission(attempt)
                look.attempts[job.paths] = attempt
                if not attempt.cluster or attempt.cluster == executor.cluster():
                    look.jobs[job.paths] = job
        unknown = [job for job in look.jobs.values() if not job.job_id]
        if unknown:
            look.is_submitting = is_submitting(look.run)
            if ids is None:
                ids = executor.ids_by_log()
            for job in unknown:
                job_id = ids.get((os.path.basename(look.run.folder), job.paths), "")
                look.jobs[job.paths] = Submitted(job_id, job.paths, job.elements)


def _ask(executor: Executor, looks: Sequence[Look]) -> None:
    """The scheduler first: an element that ends between the two looks has left its exit file."""
    _find_jobs(executor, looks)
    seen = executor.poll([job for look in looks for job in look.jobs.values()])
    for look in looks:
        run, look.seen = look.run, seen
        try:
            look.files = run.site.read(run.folder, [*_STATE_FILES, paths.ended(run.record.attempt)])
        except OSError as error:
            look.error = error
    forgotten = [job for look in looks for job in look.forgotten]
    if forgotten:
        for key, ending in executor.recall(forgotten).items():
            seen.setdefault(key, ending)


def look_at(runs: Sequence[Run]) -> list[Look]:
    """A scheduler that cannot be reached is an `error` only of its own runs."""
    looks = [Look(run) for run in runs]
    groups: dict[object, list[Look]] = defaultdict(list)
    for look in looks:
        if look.run.record.executor == "local":
            groups[look.run.folder].append(look)
        else:
            groups[look.run.ssh].append(look)
    for group in groups.values():
        try:
            _ask(group[0].run.executor, group)
        except (SiteError, OSError) as error:
            for look in group:
                look.error = error
    return looks
