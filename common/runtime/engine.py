"""Start a step's engine in its job: which process leads, and what the engine is told."""

import os
import shutil
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

from ..engines.adapters import misplaced_adapter
from ..engines.flags import Flags
from ..engines.launch import Launch
from ..engines.processes.workers import gather_workers, serve_as_worker
from ..engines.table import ENGINES
from ..errors import StepError, StopRequestedError
from ..notices import warn
from ..options.step import EngineStepOptions
from .context import JobContext
from .lifecycle import step_command

if TYPE_CHECKING:
    from ..targets.target import Target

_MPI_LAUNCHER = "trtllm-llmapi-launch"
_UNDER_MPI_LAUNCHER = "TLLM_SPAWN_PROXY_PROCESS"


def _check_adapter(options: EngineStepOptions, target: "Target") -> None:
    """Fail before the engine starts, if it would not run the target with its adapter."""
    misplaced = misplaced_adapter(Flags.parse(options.engine_flags))
    if misplaced:
        flag, path = misplaced
        said = f"with {flag}, the engine loads an adapter and runs without it"
        raise StepError("bad-argument", f"{said}. Give --lora {path} in its place, or set `lora`.")
    if not target.lora:
        return
    base, own_template = target.lora.other_base(target.name), target.lora.chat_template
    if base:
        warn(f"the adapter {target.adapter} was trained on {base}, and runs on {target.name}")
    is_same = str(own_template).strip() == str(target.chat_template).strip()
    if own_template and not (is_same or options.chat_template):
        warn(
            f"the adapter {target.adapter} has another chat template than the model, and servers "
            "use the model's. If it was trained with its own, give that file as chat_template."
        )


def export_hub_token(options: EngineStepOptions) -> None:
    """A server gets the recipe's `hf-token` as a variable. Each node does this for its own."""
    token = Flags.parse(options.engine_flags).value("hf_token")
    if token:
        os.environ["HF_TOKEN"] = token


def launch_of(
    options: EngineStepOptions,
    job: JobContext,
    target: "Target",
    max_length: int,
    media: Collection[str] = (),
) -> Launch:
    """What a step with these options tells its engine. `media` are the kinds that prompts hold."""
    _check_adapter(options, target)
    export_hub_token(options)
    rendering = None
    if media:
        names = ("chat_template", "mm_processor_kwargs")
        rendering = Flags.dashed({name: getattr(options, name) for name in names})
    return Launch(
        target,
        Flags.parse(options.engine_flags),
        max_length,
        options.tensor_parallel_size,
        options.expert_parallel_size,
        concurrency=options.concurrency_of(dict(options), options.model_fields_set),
        workers=job.workers,
        startup_seconds=options.startup_timeout,
        media=rendering,
        chat_template=options.chat_template,
    )


def _hide_srun_from_mpi() -> None:
    """MPI cannot spawn ranks where it takes itself for a task that srun started.

    The launcher hides the same variables from its command.
    """
    for name in list(os.environ):
        if name.startswith(("SLURM_", "PMIX_", "PMI_")):
            del os.environ[name]


def _join_mpi(job: JobContext, argv: list[str]) -> None:
    """Become TensorRT-LLM's launcher, which runs this step on the first rank and workers on all.

    A job of one task needs no launcher, since TensorRT-LLM then spawns its ranks itself.
    """
    if _UNDER_MPI_LAUNCHER in os.environ:
        return
    if job.processes == 1:
        _hide_srun_from_mpi()
        return
    launcher = shutil.which(_MPI_LAUNCHER)
    if not launcher:
        raise StepError("missing-package", f"several MPI ranks need {_MPI_LAUNCHER} on PATH")
    os.execv(launcher, [launcher, *step_command(argv)])


@contextmanager
def leading(job: JobContext, engine: str | None, argv: list[str]) -> Iterator[JobContext]:
    """The job of the one process that runs the step. The others serve its engine, and exit."""
    layout, server_nodes = None, 1
    if engine:
        layout = ENGINES[engine].layout
    if layout == "per-node":
        server_nodes = job.nodes
    if layout == "mpi":
        _join_mpi(job, argv)
    if layout == "per-node" and not job.is_first_on_node:
        sys.exit(0)
    try:
        if layout == "per-node" and job.node_rank:
            serve_as_worker(job.head, job.port, job.node_rank)
            sys.exit(0)
        job.progress.watchdog.start()
        with gather_workers(job.head, job.port, server_nodes) as workers:
            yield replace(job, workers=workers)
    except StepError as error:
        # Slurm's TERM reaches the server too.
        if error.code == "server-died" and job.told_to_stop:
            raise StopRequestedError from None
        raise
