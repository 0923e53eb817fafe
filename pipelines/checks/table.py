"""Every check, in the order in which it runs."""

from collections.abc import Callable, Iterable

from ..findings import Finding
from ..runs.plan import Plan
from ..runs.tasks import PlannedTask
from . import machine, scheduling, steps

TASK_CHECKS: tuple[Callable[[PlannedTask, Plan], Iterable[Finding]], ...] = (
    steps.script_or_inline,
    steps.script_exists,
    steps.arguments_parse,
    steps.engine_flags_parse,
    steps.requirements_exist,
    scheduling.array_is_allowed,
    scheduling.mounts_can_be_written,
    machine.inputs_exist,
    machine.one_node_suffices,
)
PLAN_CHECKS: tuple[Callable[[Plan], Iterable[Finding]], ...] = (
    scheduling.folder_can_be_carried,
    scheduling.one_host,
    machine.weights_fit_here,
)


def run_checks(plan: Plan) -> list[Finding]:
    findings = [f for task in plan.active for check in TASK_CHECKS for f in check(task, plan)]
    return findings + [finding for check in PLAN_CHECKS for finding in check(plan)]
