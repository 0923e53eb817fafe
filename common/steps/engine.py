"""From a step's options and its job to the engine that it runs."""

import os
import shutil
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

from ..engines.flags import Flags
from ..engines.launch import Launch
from ..engines.server.crew import follow, gathering
from ..engines.table import ENGINES
from ..errors import StepError, StopRequestedError
from ..options.declaration import options_by_name
from .declaration import EngineStepOptions, StepOptions
from .job import Job
from .table import Script

if TYPE_CHECKING:
    from ..targets.target import Target

_MPI_LAUNCHER = "trtllm-llmapi-launch"
_UNDER_MPI_LAUNCHER = "TLLM_SPAWN_PROXY_PROCESS"


def launch_of(
    options: EngineStepOptions,
    job: Job,
    target: "Target",
    max_length: int,
    media: Collection[str] = (),
) -> Launch:
    """`media` are the kinds that the prompts hold."""
    rendering = {name: getattr(options, name) for name in ("chat_template", "mm_processor_kwargs")}
    return Launch(
        target,
        Flags.parse(options.engine_flags),
        max_length,
        options.tensor_parallel_size,
        options.expert_parallel_size,
        crew=job.crew,
        startup_seconds=options.startup_timeout,
        media=Flags.dashed(rendering) if media else None,
    )


def choose_engine(script: Script, options: StepOptions) -> tuple[Script, StepOptions, str | None]:
    """Where the container lacks the script's engine, use the one that it holds."""
    engine = options.engine_of(dict(options))
    if not (script.fallback and isinstance(options, EngineStepOptions)):
        return script, options, engine
    own, other = ENGINES[script.variant], ENGINES[script.fallback]
    assert own.server
    assert other.server
    if own.server.is_installed or not other.server.is_installed:
        return script, options, engine
    flags = Flags.parse(options.engine_flags)
    foreign = flags.names - other.other_flags - set(options_by_name(other.options))
    without = f", without the flags {', '.join(sorted(foreign))}" if foreign else ""
    print(
        f"note: {own.name} is not installed here, so this {script.step} uses {other.name}{without}"
    )
    kept = {"engine_flags": flags.without(foreign).words}
    return (
        replace(script, variant=script.fallback),
        options.model_copy(update=kept),
        script.fallback,
    )


def _join_mpi(job: Job, argv: list[str]) -> None:
    """Its launcher runs this step again on the first rank, and a worker on every other."""
    if job.processes == 1 or _UNDER_MPI_LAUNCHER in os.environ:
        return
    if not (launcher := shutil.which(_MPI_LAUNCHER)):
        raise StepError("missing-package", f"several MPI ranks need {_MPI_LAUNCHER} on PATH")
    os.execv(launcher, [launcher, sys.executable, "-P", "-m", str(__package__), *argv])


@contextmanager
def leading(job: Job, engine: str | None, argv: list[str]) -> Iterator[Job]:
    """The job of the one process that runs the step. The others serve its engine, and exit."""
    layout = ENGINES[engine].layout if engine else None
    if layout == "mpi":
        _join_mpi(job, argv)
    if layout == "per-node" and not job.is_first_on_node:
        sys.exit(0)
    try:
        if layout == "per-node" and job.node_rank:
            follow(job.head, job.port, job.node_rank)
            sys.exit(0)
        job.progress.watchdog.start()
        with gathering(job.head, job.port, job.nodes if layout == "per-node" else 1) as crew:
            yield replace(job, crew=crew)
    except StepError as error:
        # Slurm's TERM reaches the server too.
        if error.code == "server-died" and job.told_to_stop:
            raise StopRequestedError from None
        raise
