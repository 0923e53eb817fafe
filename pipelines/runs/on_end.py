"""The job that follows a chain, however it ends, and runs the user's `on_end` command."""

import sys
from collections.abc import Sequence
from dataclasses import replace

from slurm_factory import paths
from slurm_factory.arrays import Array
from slurm_factory.jobs import Job

from ..bundled import CODE_ROOT
from .plan import Plan

NAME = "on_end"
_MINUTES = 10
# $1 is the command, $2 the run and $3 its attempt.
_CODE = """\
if "$DRAFTLINE_PYTHON" -P -c 'import pipelines.cli.on_end'; then
    exec "$DRAFTLINE_PYTHON" -P -m pipelines.cli.on_end "$@"
fi
export DRAFTLINE_RUN=$2 DRAFTLINE_STATE=unknown DRAFTLINE_CAUSE=unknown DRAFTLINE_TASK=''
export DRAFTLINE_VERDICT="$2 has ended. Its Python lacks the launcher's packages, so run triage."
bash -c "$1" <<<'{"state": "unknown", "cause": "unknown"}'
"""


def command_of(plan: Plan) -> str | None:
    return plan.recipe.top.on_end or plan.recipe.profile.on_end


def with_ending(plan: Plan, jobs: Sequence[Job]) -> list[Job]:
    """It needs triage, and so runs outside any container, on the launcher's packages."""
    if not (jobs and (command := command_of(plan))):
        return list(jobs)
    last, place, profile = jobs[-1], plan.destination, plan.recipe.profile
    # Many GPU partitions refuse a job that asks for none.
    gpus = 0 if profile.cpu_partition else min(last.config.gpus_per_node or 0, 1)
    small = {"nodes": 1, "gpus_per_node": gpus, "array": "0", "time": str(_MINUTES), "mem": "2G"}
    small |= dict.fromkeys(("segment", "cpus_per_task", "mail_user", "mail_type"))
    small |= {"requeue": False, "srun_args": [], "warning_seconds": 20}
    if profile.cpu_partition:
        small |= {"partition": profile.cpu_partition, "constraint": None}
    code = f"{place.folder}/{paths.CODE}/{NAME}" if place.ssh else str(CODE_ROOT)
    ending = replace(
        last,
        name=NAME,
        title=f"{plan.recipe.name}.{NAME}",
        command=["bash", "-c", _CODE, NAME, command, place.folder, str(place.attempt)],
        environment={"PYTHONPATH": code},
        config=last.config.model_copy(update=small),
        layout="one",
        python=(profile.python or "python3") if place.ssh else sys.executable,
        elements=Array(),
        secrets=frozenset(),
        container=None,
        requirements=[],
        after=dict.fromkeys((job.name for job in jobs), "afterany"),
        follows_the_end=True,
    )
    return [*jobs, ending]
