"""What this machine must offer to a run on it. Nothing may download before these pass."""

import os
from collections.abc import Iterator

from common.data.sources import is_hub_name
from common.options.declaration import SCRATCH, Reads, Writes
from slurm_factory.local import memory_gb

from ..findings import Finding
from ..runs.destination import is_under
from ..runs.plan import Plan
from ..runs.tasks import PlannedTask

_ELSEWHERE = "run it on a cluster, with --cluster NAME"


def inputs_exist(task: PlannedTask, plan: Plan) -> Iterator[Finding]:
    earlier = plan.active[: plan.active.index(task)]
    if plan.destination.executor != "local" or not all(other.step for other in earlier):
        return
    made = [SCRATCH, *(path for other in earlier for _, path in other.paths(Writes))]
    for option, written in task.paths(Reads):
        path = plan.host_path(written)
        is_model = option.mark(Reads) == Reads(("model",))
        on_hub = path[:1] not in "/.~" if is_model else is_hub_name(path)
        if not (
            on_hub or os.path.exists(path) or any(is_under(written, folder) for folder in made)
        ):
            fix = "a relative path is looked up in the current folder, then beside the recipe"
            fix = "check the path" if os.path.isabs(path) else fix
            yield Finding.error(
                "missing-input", f"{path} does not exist", task.source_of(option.name), fix
            )


def one_node_suffices(task: PlannedTask, plan: Plan) -> Iterator[Finding]:
    nodes = task.source.slurm.nodes
    if plan.destination.executor == "local" and nodes > 1:
        message = f"{task.name} asks for {nodes} nodes, and a local run has one"
        at = task.source.place_of("slurm_config", "nodes")
        yield Finding.error("too-large-for-here", message, at, f"set it to 1, or {_ELSEWHERE}")


def weights_fit_here(plan: Plan) -> Iterator[Finding]:
    model = plan.recipe.top.model
    size = model.weights.gb if model and model.weights else None
    if plan.destination.executor == "local" and size and any(task.engine for task in plan.active):
        gpu_gb, host_gb = memory_gb()
        # A CPU computes in float32, at least twice the size of the checkpoint.
        needed, room = (size, gpu_gb) if gpu_gb else (2 * size, host_gb)
        if needed > room:
            where = "GPU memory" if gpu_gb else "memory, and no GPU"
            message = (
                f"the weights need {needed:.0f} GB, and this machine has {room:.0f} GB of {where}"
            )
            at = plan.recipe.resolved.nearest(["model", "weights", "gb"]).at
            yield Finding.error("too-large-for-here", message, at, _ELSEWHERE)
