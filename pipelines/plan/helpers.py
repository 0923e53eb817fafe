"""Helper tasks, which the launcher adds to a recipe's: the preflight, and `on_end`.

To add one, write a function from the plan and the tasks that will run to `ChainTask`s, and list it
at the end of this file. A helper that is one of our steps goes into `Plan.helpers` instead. Those
that prepare prompts may stand between the recipe's tasks, and are in `preparing.py`.
"""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace

from slurm_factory import paths
from slurm_factory.arrays import Array
from slurm_factory.settings import SlurmConfig

from ..bundled import CODE_ROOT
from .jobs import ChainTask, job_of
from .plan import Plan
from .preflight import preflights
from .tasks import PlannedTask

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


def _on_end_config(plan: Plan, config: SlurmConfig) -> SlurmConfig:
    """The last task's request, cut down to what a short command needs."""
    small: dict[str, object] = {
        "nodes": 1,
        # Many GPU partitions refuse a job that asks for none.
        "gpus_per_node": min(config.gpus_per_node or 0, 1),
        "array": "0",
        "mem": "2G",
        "time": str(_ON_END_MINUTES),
        "requeue": False,
        "srun_args": [],
        "warning_seconds": 20,
    }
    small |= dict.fromkeys(("segment", "cpus_per_task", "mail_user", "mail_type"))
    partition = plan.recipe.profile.cpu_partition
    if partition:
        small |= {"partition": partition, "constraint": None, "gpus_per_node": 0}
    return config.model_copy(update=small)


def on_end(plan: Plan, tasks: Sequence[PlannedTask]) -> Iterator[ChainTask]:
    """The job that follows the chain, however that ends, and runs the user's `on_end` command.

    It needs triage, and so runs outside any container, on the launcher's packages.
    """
    command = on_end_command(plan)
    if not command:
        return
    last, place = job_of(plan, tasks[-1]), plan.destination
    code, python = str(CODE_ROOT), sys.executable
    if place.ssh:
        code = f"{place.folder}/{paths.CODE}/{ON_END}"
        python = plan.recipe.profile.python or "python3"
    ending = replace(
        last,
        name=ON_END,
        title=f"{plan.recipe.name}.{ON_END}",
        command=["bash", "-c", _CODE, ON_END, command, place.folder, str(place.attempt)],
        environment={"PYTHONPATH": code},
        config=_on_end_config(plan, tasks[-1].source.slurm),
        layout="one",
        python=python,
        elements=Array(),
        secrets=frozenset(),
        container=None,
        requirements=[],
        follows_the_end=True,
    )
    yield ChainTask(ending, is_helper=True)


HELPERS_BEFORE = (preflights,)
HELPERS_AFTER = (on_end,)
