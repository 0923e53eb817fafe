"""One short job per container, which checks its mounts and packages before any task starts."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from common.data.sources import is_hub_name
from common.engines.table import ENGINES
from common.options.declaration import SCRATCH, Reads, Writes
from slurm_factory import paths
from slurm_factory.arrays import Array
from slurm_factory.jobs import Job
from slurm_factory.settings import seconds_of

from .destination import is_under
from .tasks import PlannedTask

if TYPE_CHECKING:
    from .plan import Plan

PREFIX = "preflight_"
# Most of it is for pulling the image.
_MINUTES = 30


def _packages(plan: "Plan", task: PlannedTask) -> Iterator[str]:
    yield from task.step.options.packages if task.step else ()
    if engine := plan.engine(task) or task.live_engine:
        yield from ENGINES[engine].packages
    elif task.value("server_url"):
        yield "aiohttp"
    for option, path in task.paths(Reads):
        reads = option.mark(Reads)
        if reads and "prompts" in reads.kinds and path.lower().endswith(".parquet"):
            yield "pyarrow"
        elif reads and "prompts" in reads.kinds and is_hub_name(path) and path.count("/") == 1:
            yield from ["datasets"] * (not plan.recipe.profile.offline)


def _inputs(plan: "Plan", task: PlannedTask) -> Iterator[str]:
    """Those that must exist already. A user's own script may make any path."""
    earlier = plan.before(task)
    if all(other.step for other in earlier):
        made = [SCRATCH, *(path for other in earlier for _, path in other.paths(Writes))]
        for _, path in task.needs:
            given = plan.as_given(path, in_container=True)
            if os.path.isabs(given) and not any(is_under(path, folder) for folder in made):
                yield given


def preflight_jobs(plan: "Plan", tasks: Sequence[PlannedTask], jobs: Sequence[Job]) -> list[Job]:
    groups: dict[object, list[tuple[PlannedTask, Job]]] = {}
    for task, job in zip(tasks, jobs, strict=True):
        if job.container:
            same = (job.container.image, *job.requirements, *job.config.container_mounts)
            groups.setdefault(same, []).append((task, job))
    return [_preflight(plan, f"{PREFIX}{n}", group) for n, group in enumerate(groups.values())]


def _preflight(plan: "Plan", name: str, group: list[tuple[PlannedTask, Job]]) -> Job:
    first = group[0][1]
    assert first.container
    mounts = [mount for _, job in group if job.container for mount in job.container.mounts]
    inputs = [path for task, _ in group for path in _inputs(plan, task)]
    packages = [package for task, _ in group for package in _packages(plan, task)]
    limit = min(_MINUTES * 60, seconds_of(first.config.time) or _MINUTES * 60)
    small = {
        "nodes": 1,
        # Many GPU partitions refuse a job that asks for none.
        "gpus_per_node": min(first.config.gpus_per_node or 0, 1),
        "time": str(max(limit // 60, 1)),
        "array": "0",
        "segment": None,
        "mail_type": first.config.mail_type or (first.config.mail_user and "FAIL"),
    }
    script = f"{first.folder}/{paths.CODE}/common/preflight.sh"
    return replace(
        first,
        name=name,
        title=f"{plan.recipe.name}.{name}",
        command=["bash", script, *dict.fromkeys(inputs), "--", *dict.fromkeys(packages)],
        config=first.config.model_copy(update=small),
        layout="one",
        elements=Array(),
        container=replace(first.container, mounts=tuple(dict.fromkeys(mounts))),
    )
