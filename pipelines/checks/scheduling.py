"""What Slurm and the container runtimes can be asked."""

import re
from collections.abc import Iterator

from slurm_factory.arrays import Array

from ..findings import Finding
from ..runs.plan import Plan
from ..runs.tasks import PlannedTask


def array_is_allowed(task: PlannedTask, _: Plan) -> Iterator[Finding]:
    """Elements of a step that cannot share its work would all write one folder."""
    count = len(Array.parse(task.source.slurm.array).indices)
    if task.step and not task.step.options.shardable and count > 1:
        yield Finding.error(
            "array-not-allowed",
            f"{task.name} has an array of {count} elements, but {task.step.step} runs as one job",
            task.source.place_of("slurm_config", "array"),
            "remove the array; to use more GPUs, raise nodes or gpus_per_node",
        )


def mounts_can_be_written(task: PlannedTask, plan: Plan) -> Iterator[Finding]:
    container = plan.container(task)
    for mount in container.mounts if container else ():
        if "," in mount or mount.count(":") > 2:
            yield Finding.error(
                "bad-value",
                f"{mount} cannot be mounted: a container runtime splits paths at , and :",
                task.source.place_of("slurm_config", "container"),
                "use a path without them",
            )
            return


def folder_can_be_carried(plan: Plan) -> Iterator[Finding]:
    """A colon would split PYTHONPATH. The others cannot stand in an sbatch directive."""
    slurm = plan.destination.executor == "slurm"
    if bad := re.search(r"[:\\\x00-\x1f]" if slurm else ":", plan.destination.folder):
        recipe = plan.recipe
        node = recipe.resolved.get("job_dir") or recipe.site.get("job_dir") or recipe.resolved
        message = f"the run folder {plan.destination.folder!r} cannot hold {bad[0]!r}"
        yield Finding.error("bad-value", message, node.at, "choose another job_dir")


def one_host(plan: Plan) -> Iterator[Finding]:
    hosts = {task.source.slurm.host: task for task in plan.active if task.source.slurm.host}
    if len(hosts) > 1:
        at = list(hosts.values())[-1].source.place_of("slurm_config", "host")
        message = f"the tasks name several hosts: {', '.join(hosts)}"
        yield Finding.error("bad-value", message, at, "a chain runs on one cluster; name one host")
