"""Start a step's engine in its job: which process leads, and what the engine is told."""

import os
import shutil
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

from ..engines.flags import Flags
from ..engines.launch import Launch
from ..engines.processes.workers import gather_workers, serve_as_worker
from ..engines.table import ENGINES
from ..errors import StepError, StopRequestedError
from ..options.step import EngineStepOptions
from .context import JobContext
from .lifecycle import step_command

if TYPE_CHECKING:
    from ..targets.target import Target

_MPI_LAUNCHER = "trtllm-llmapi-launch"
_UNDER_MPI_LAUNCHER = "TLLM_SPAWN_PROXY_PROCESS"


def launch_of(
    options: EngineStepOptions,
    job: JobContext,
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
        concurrency=options.concurrency_of(dict(options), options.model_fields_set),
        workers=job.workers,
        startup_seconds=options.startup_timeout,
        media=Flags.dashed(rendering) if media else None,
    )


def _join_mpi(job: JobContext, argv: list[str]) -> None:
    """Its launcher runs this step again on the first rank, and a worker on every other."""
    if job.processes == 1 or _UNDER_MPI_LAUNCHER in os.environ:
        return
    launcher = shutil.which(_MPI_LAUNCHER)
    if not launcher:
        raise StepError("missing-package", f"several MPI ranks need {_MPI_LAUNCHER} on PATH")
    os.execv(launcher, [launcher, *step_command(argv)])


@contextmanager
def leading(job: JobContext, engine: str | None, argv: list[str]) -> Iterator[JobContext]:
    """The job of the one process that runs the step. The others serve its engine, and exit."""
    layout = ENGINES[engine].layout if engine else None
    if layout == "mpi":
        _join_mpi(job, argv)
    if layout == "per-node" and not job.is_first_on_node:
        sys.exit(0)
    try:
        if layout == "per-node" and job.node_rank:
            serve_as_worker(job.head, job.port, job.node_rank)
            sys.exit(0)
        job.progress.watchdog.start()
        with gather_workers(
            job.head, job.port, job.nodes if layout == "per-node" else 1
        ) as workers:
            yield replace(job, workers=workers)
    except StepError as error:
        # Slurm's TERM reaches the server too.
        if error.code == "server-died" and job.told_to_stop:
            raise StopRequestedError from None
        raise
