"""What Slurm and the container runtimes can be asked."""

import re
from collections.abc import Iterator

from slurm_factory.arrays import Array

from ..findings import Finding, Place, Unchecked
from ..plan.plan import Plan
from ..plan.tasks import PlannedTask


def array_is_allowed(task: PlannedTask, _: Plan) -> Iterator[Finding]:
    """Elements of a step that cannot share its work would all write one folder."""
    count = len(Array.parse(task.source.slurm.array).indices)
    if task.step and not task.step.options.shardable and count > 1:
        yield Finding.error(
            "array-not-allowed",
            f"{task.name} has an array of {count} elements, but {task.step_name} runs as one job",
            task.source.place_of("slurm_config", "array"),
            "remove the array; to use more GPUs, raise nodes or gpus_per_node",
        )


def segment_divides_nodes(task: PlannedTask, _: Plan) -> Iterator[Finding]:
    slurm = task.source.slurm
    if slurm.segment and slurm.nodes > slurm.segment and slurm.nodes % slurm.segment:
        message = f"segments of {slurm.segment} nodes cannot make up {slurm.nodes}"
        at = task.source.place_of("slurm_config", "segment")
        yield Finding.error("bad-value", message, at, "make segment a divisor of nodes")


def units_are_meant(task: PlannedTask, _: Plan) -> Iterator[Finding]:
    slurm, at = task.source.slurm, task.source.place_of
    minutes = re.fullmatch(r"0?([2-9]|1[0-9]|2[0-4]):00", slurm.time)
    if minutes:
        message = f"Slurm reads the time {slurm.time} as {minutes[1]} minutes"
        fix = f"write {slurm.time}:00 for hours, or {minutes[1]} for minutes"
        yield Finding.warning("suspicious-value", message, at("slurm_config", "time"), fix)
    if re.fullmatch(r"[1-9][0-9]{0,2}", slurm.mem):
        message = f"Slurm reads the mem {slurm.mem} as megabytes"
        fix = f"write {slurm.mem}G, or {slurm.mem}M"
        yield Finding.warning("suspicious-value", message, at("slurm_config", "mem"), fix)


def _origin_of(mount: str, task: PlannedTask, plan: Plan) -> Place:
    """The key that brings the comma into a mount, if one of the site's folders does."""
    trees = (plan.recipe.resolved, plan.recipe.site)
    nodes = (tree.get(key) for key in ("job_name", "job_dir", "hf_local") for tree in trees)
    found = (n.at for n in nodes if n and re.search("[,:]", n.text) and n.text in mount)
    return next(found, task.source.place_of("slurm_config", "container"))


def mounts_can_be_written(task: PlannedTask, plan: Plan) -> Iterator[Finding]:
    container = plan.container(task)
    if container:
        for mount in container.mounts:
            if "," in mount or mount.count(":") > 2:
                yield Finding.error(
                    "bad-value",
                    f"{mount} cannot be mounted: a container runtime splits paths at , and :",
                    _origin_of(mount, task, plan),
                    "use a path without them",
                )
                return


def folder_can_be_carried(plan: Plan) -> Iterator[Finding]:
    """A colon would split PYTHONPATH. The others cannot stand in an sbatch directive."""
    slurm = plan.destination.executor == "slurm"
    bad = re.search(r"[:\\\x00-\x1f]" if slurm else ":", plan.destination.folder)
    if bad:
        recipe = plan.recipe
        node = recipe.resolved.get("job_dir") or recipe.site.get("job_dir") or recipe.resolved
        message = f"the run folder {plan.destination.folder!r} cannot hold {bad[0]!r}"
        yield Finding.error("bad-value", message, node.at, "choose another job_dir")


def site_accepts_jobs(plan: Plan) -> Iterator[Unchecked]:
    if plan.destination.executor == "slurm" and plan.active:
        yield Unchecked("the cluster's partitions, accounts and limits: a launch asks Slurm first")


def one_host(plan: Plan) -> Iterator[Finding]:
    hosts = {task.source.slurm.host: task for task in plan.active if task.source.slurm.host}
    if len(hosts) > 1:
        at = list(hosts.values())[-1].source.place_of("slurm_config", "host")
        message = f"the tasks name several hosts: {', '.join(hosts)}"
        yield Finding.error("bad-value", message, at, "a chain runs on one cluster; name one host")
