"""Run jobs on Slurm, and ask it about them in one call."""

import re
import shutil
import subprocess
from collections.abc import Callable, Iterator, Mapping, Sequence

from .arrays import Array
from .errors import RefusedError, SiteError
from .executors import Seen, Sightings, State, Submitted
from .jobs import Job
from .sites import Result, Site

_STATES: dict[str, State] = {
    "COMPLETED": "succeeded",
    "CANCELLED": "cancelled",
    **dict.fromkeys(("PENDING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED"), "pending"),
    **dict.fromkeys(("RESV_DEL_HOLD", "SPECIAL_EXIT"), "pending"),
    **dict.fromkeys(("FAILED", "TIMEOUT", "OUT_OF_MEMORY", "NODE_FAIL", "PREEMPTED"), "failed"),
    **dict.fromkeys(("BOOT_FAIL", "DEADLINE", "REVOKED"), "failed"),
}
_REASONS = {"TIMEOUT": "time limit", "FAILED": ""}
# Without it, Slurm cuts long lists of indices short.
_WHOLE_LISTS = ("env", "SLURM_BITSTR_LEN=0")


def controller_answers() -> bool:
    if not shutil.which("scontrol"):
        return False
    try:
        ping = subprocess.run(["scontrol", "ping"], capture_output=True, timeout=5, check=False)
    except subprocess.TimeoutExpired:
        return False
    return b"UP" in ping.stdout


def _seen(slurm_state: str, reason: str = "", time_left: str = "") -> Seen:
    name = slurm_state.split()[0]
    state = _STATES.get(name, "running")
    if state == "failed":
        return Seen(state, _REASONS.get(name, name.lower().replace("_", " ")), slurm_state=name)
    if state == "pending" and reason != "None":
        return Seen(state, reason)
    if state == "running":
        return Seen(state, time_left=time_left)
    return Seen(state)


def _sightings(output: str) -> Iterator[tuple[tuple[str, int], Seen]]:
    """From lines of `ID_INDICES|STATE|…`. Elements that never started may share one."""
    for line in output.splitlines():
        match = re.fullmatch(r"(\d+)_\[?([\d,:%-]+)\]?\|(\w.*)", line.strip())
        if match:
            seen = _seen(*match[3].split("|")[:3])
            for index in Array.parse(match[2]).indices:
                yield (match[1], index), seen


def _ids(submitted: Sequence[Submitted]) -> str:
    return ",".join(dict.fromkeys(job.job_id for job in submitted))


def _refusal(job: Job, result: Result) -> SiteError:
    reason = re.sub(r"sbatch: (error: )?|allocation failure: ", "", result.errors)
    if result.status == 127 or "slurm controller" in reason:
        return SiteError(f"cannot reach Slurm: {reason}")
    if re.search("node configuration is not available|Memory specification|CPU count", reason):
        config = job.config
        reason += (
            f"\nOn each node it asks for {config.gpus_per_node or 0} GPUs, mem {config.mem} and "
            f"cpus_per_task {config.cpus_per_task}. `site` writes a profile with your nodes' sizes"
        )
    return RefusedError(f"Slurm refuses {job.name}: {reason}")


class SlurmExecutor:
    poll_seconds = 20.0

    def __init__(self, site: Site) -> None:
        self._site = site

    def verify(self, jobs: Sequence[Job]) -> None:
        from .sbatch import sbatch_command, sbatch_text  # A look at a run needs no submitit.

        results = (
            (job, self._site.run([*sbatch_command(job), "--test-only"], sbatch_text(job)))
            for job in jobs
        )
        refusals = [_refusal(job, result) for job, result in results if result.status]
        if refusals:
            raise type(refusals[0])("\n".join(dict.fromkeys(map(str, refusals))))

    def submit(
        self, jobs: Sequence[Job], secrets: Mapping[str, str], record: Callable[[Job, str], None]
    ) -> None:
        from .sbatch import job_id_in, sbatch_command

        ids: dict[str, str] = {}
        try:
            for job in jobs:
                edges = ",".join(f"{edge}:{ids[name]}" for name, edge in job.after.items())
                command = sbatch_command(job)
                if edges:
                    command.append(f"--dependency={edges}")
                result = self._site.run([*command, f"{job.folder}/{job.paths.sbatch}"], "", secrets)
                if result.status:
                    raise _refusal(job, result)
                ids[job.name] = job_id_in(result.output)
                record(job, ids[job.name])
        except BaseException:
            self._cancel(list(ids.values()))
            raise

    def poll(self, submitted: Sequence[Submitted]) -> Sightings:
        if not submitted:
            return {}
        squeue = ["squeue", "--noheader", "--array", "--states=all", "--format=%F_%K|%T|%r|%L"]
        result = self._site.run([*squeue, f"--jobs={_ids(submitted)}"])
        if result.status and "Invalid job id" not in result.errors:
            raise SiteError(f"squeue failed: {result.errors}")
        return dict(_sightings(result.output))

    def recall(self, submitted: Sequence[Submitted]) -> Sightings:
        """Accounting lags, may be off, and keeps some dead jobs as running: take only endings."""
        sacct = ["sacct", "--noheader", "--allocations", "--parsable2", "--format=JobID,State"]
        output = self._site.run([*_WHOLE_LISTS, *sacct, f"--jobs={_ids(submitted)}"]).output
        endings = ("succeeded", "failed", "cancelled")
        return {key: seen for key, seen in _sightings(output) if seen.state in endings}

    def cancel(self, submitted: Sequence[Submitted]) -> None:
        self._cancel([job.job_id for job in submitted])

    def _cancel(self, ids: list[str]) -> None:
        # Last first, or a job that waits with `afterany` starts when the one before it ends.
        for job_id in reversed(ids):
            result = self._site.run(["scancel", job_id])
            if result.status and "Invalid job id" not in result.errors:
                raise SiteError(f"scancel failed: {result.errors}")
