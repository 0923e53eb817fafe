"""The CPU cores that a step may use, and whether they can keep its GPUs busy."""

import os
import sys

from ..engines.table import ENGINES
from ..errors import counted
from ..notices import warn
from ..options.step import Layout, StepOptions
from .context import is_rank

# vLLM runs an API server and an engine core beside its workers, and the step is a third process.
_BESIDE_A_SERVER = 3
# Other steps read their input in a thread.
_BESIDE_OTHERS = 1


def usable_cores() -> int:
    """Those that Slurm gave this process, or all of the machine's."""
    if sys.platform == "linux":
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def core_shortage(layout: Layout) -> str | None:
    """A warning, if this node's GPUs would wait for its cores. `layout` is the step's or engine's.

    Without a GPU there is none, since the cores are then the hardware that the user chose.
    """
    import torch

    gpus = torch.cuda.device_count()
    if not gpus:
        return None
    # Each task of MPI has one rank, and cores of its own.
    ranks = 1
    if layout in ("per-node", "per-gpu"):
        ranks = gpus
    needed = ranks + _BESIDE_OTHERS
    if layout == "per-node":
        needed = ranks + _BESIDE_A_SERVER
    cores = usable_cores()
    if cores >= needed:
        return None
    return (
        f"the job has {counted(cores, 'CPU core')} for {counted(ranks, 'rank')}, and needs "
        f"{needed}. Its GPUs will wait for the host, which slows it and distorts any speed-up. "
        f"Set slurm_config.cpus_per_task to at least {needed}."
    )


def warn_of_few_cores(options: StepOptions, engine: str | None) -> None:
    """Print the shortage of a step that works on GPUs, once for all its ranks."""
    if is_rank(os.environ) and os.environ["RANK"] != "0":
        return
    shortage = None
    if engine:
        shortage = core_shortage(ENGINES[engine].layout)
    elif options.layout == "per-gpu":
        shortage = core_shortage(options.layout)
    if shortage:
        warn(shortage)
