"""Helper tasks, which the launcher adds to a recipe's: the preflight, and `on_end`.

To add one, write a function from the plan and the tasks that will run to `ChainTask`s, and list it
at the end of this file. A helper that is one of our steps goes into `Plan.helpers` instead.
"""

import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace

from common.engines.table import ENGINES
from common.options.declaration import SCRATCH, Reads, Writes
from common.prompts.sources import is_hub_name
from slurm_factory import paths
from slurm_factory.arrays import Array
from slurm_factory.jobs import Job
from slurm_factory.settings import seconds_of

from ..bundled import CODE_ROOT
from .destination import is_under
from .jobs import ChainTask, job_of
from .plan import Plan
from .tasks import PlannedTask

CONTAINERS_CHECKED = "condition:containers-checked"
"""What every preflight writes, and every task reads. So a bad image fails before any work."""
# Most of it is for pulling the image.
_PREFLIGHT_MINUTES = 30


def _packages(plan: Plan, task: PlannedTask) -> Iterator[str]:
    yield from task.step.options.packages if task.step else ()
    engine = plan.engine(task) or task.live_engine
    if engine:
        yield from ENGINES[engine].packages
    elif task.value("server_url"):
        yield "aiohttp"
    for option, path in task.paths(Reads):
        is_hub_set = is_hub_name(path) and path.count("/") == 1
        if "prompts" in option.kinds and path.lower().endswith(".parquet"):
            yield "pyarrow"
        elif "prompts" in option.kinds and is_hub_set and not plan.recipe.profile.offline:
            yield "datasets"


def _inputs(plan: Plan, task: PlannedTask) -> Iterator[str]:
    """Those that must exist already. A user's own script may make any path."""
    earlier = plan.before(task)
    if all(other.step for other in earlier):
        made = [SCRATCH, *(path for other in earlier for _, path in other.paths(Writes))]
        for _, path in task.needs:
            given = plan.as_given(path, in_container=True)
            if os.path.isabs(given) and not any(is_under(path, folder) for folder in made):
                yield given


def preflights(plan: Plan, tasks: Sequence[PlannedTask]) -> Iterator[ChainTask]:
    """One short job for each container, which checks its mounts and its packages."""
    groups: dict[object, list[tuple[PlannedTask, Job]]] = {}
    for task in filter(plan.container, tasks):
        job = job_of(plan, task)
        assert job.container
        same = (job.container.image, *job.requirements, *job.config.container_mounts)
        groups.setdefault(same, []).append((task, job))
    for number, group in enumerate(groups.values()):
        job = _preflight(plan, f"preflight_{number}", group)
        yield ChainTask(job, writes=(CONTAINERS_CHECKED,), is_helper=True)


def _preflight(plan: Plan, name: str, group: list[tuple[PlannedTask, Job]]) -> Job:
    first = group[0][1]
    assert first.container
    mounts = [mount for _, job in group if job.container for mount in job.container.mounts]
    inputs = [path for task, _ in group for path in _inputs(plan, task)]
    packages = [package for task, _ in group for package in _packages(plan, task)]
    limit = min(_PREFLIGHT_MINUTES * 60, seconds_of(first.config.time) or _PREFLIGHT_MINUTES * 60)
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


ON_END = "on_end"
_ON_END_MINUTES = 10
# $1 is the command, $2 the run and $3 its attempt.
_CODE = """\
if "$DRAFTLINE_PYTHON" -P -c 'import pipelines.cli.on_end'; then
    exec "$DRAFTLINE_PYTHON" -P -m pipelines.cli.on_end "$@"
fi
export DRAFTLINE_RUN=$2 DRAFTLINE_STATE=unknown DRAFTLINE_CAUSE=unknown DRAFTLINE_TASK=''
export DRAFTLINE_VERDICT="$2 has ended. Its Python lacks the launcher's packages, so run triage."
bash -c "$1" <<<'{"state": "unknown", "cause": "unknown"}'
"""


def on_end_command(plan: Plan) -> str | None:
    return plan.recipe.top.on_end or plan.recipe.profile.on_end


def on_end(plan: Plan, tasks: Sequence[PlannedTask]) -> Iterator[ChainTask]:
    """The job that follows the chain, however that ends, and runs the user's `on_end` command.

    It needs triage, and so runs outside any container, on the launcher's packages.
    """
    command = on_end_command(plan)
    if not command:
        return
    last, place, profile = job_of(plan, tasks[-1]), plan.destination, plan.recipe.profile
    # Many GPU partitions refuse a job that asks for none.
    gpus = 0 if profile.cpu_partition else min(last.config.gpus_per_node or 0, 1)
    small = {"nodes": 1, "gpus_per_node": gpus, "array": "0", "mem": "2G"}
    small |= {"time": str(_ON_END_MINUTES)}
    small |= dict.fromkeys(("segment", "cpus_per_task", "mail_user", "mail_type"))
    small |= {"requeue": False, "srun_args": [], "warning_seconds": 20}
    if profile.cpu_partition:
        small |= {"partition": profile.cpu_partition, "constraint": None}
    code = f"{place.folder}/{paths.CODE}/{ON_END}" if place.ssh else str(CODE_ROOT)
    ending = replace(
        last,
        name=ON_END,
        title=f"{plan.recipe.name}.{ON_END}",
        command=["bash", "-c", _CODE, ON_END, command, place.folder, str(place.attempt)],
        environment={"PYTHONPATH": code},
        config=last.config.model_copy(update=small),
        layout="one",
        python=(profile.python or "python3") if place.ssh else sys.executable,
        elements=Array(),
        secrets=frozenset(),
        container=None,
        requirements=[],
        follows_the_end=True,
    )
    yield ChainTask(ending, is_helper=True)


HELPERS_BEFORE = (preflights,)
HELPERS_AFTER = (on_end,)
