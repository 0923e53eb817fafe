"""Each proposal under its name in the catalogue, and the choice among its alternatives."""

from collections.abc import Callable

from ...checks.review import Review
from ...plan.jobs import job_of
from ...plan.preparing import preparing_jobs, preparing_name
from ...runs.elements import Element
from ...runs.run import Run
from ...runs.stored_recipe import review_run
from ..evidence import Case
from . import engine, job, step
from .failure import MODEL_BLANK, Failure, Proposals

FIXES: dict[str, Callable[[Failure], Proposals]] = {
    "add-package": job.add_package,
    "avoid-node": job.avoid_node,
    "caches-on-the-node": job.caches_on_the_node,
    "correct-flag": engine.correct_flag,
    "default-attention": engine.default_attention,
    "dividing-size": engine.dividing_size,
    "drafts-context": engine.drafts_context,
    "fewer-sequences": engine.fewer_sequences,
    "generic-class": engine.generic_class,
    "less-gpu-memory": engine.less_gpu_memory,
    "lower-rate": step.lower_learning_rate,
    "more-host-memory": job.more_host_memory,
    "more-patience": job.more_patience,
    "more-time": job.more_time,
    "name-the-interface": job.name_the_interface,
    "no-cpu-binding": job.no_cpu_binding,
    "nodes-own-limits": job.nodes_own_limits,
    "other-model": step.other_model,
    "short-temporary-folder": job.short_temporary_folder,
    "shorter-context": engine.shorter_context,
    "trust-code": step.trust_code,
    "use-transformers": engine.use_transformers,
}


def _faults(review: Review) -> set[str]:
    return {finding.code for finding in review.findings if finding.severity == "error"}


def _helps(proposal: list[str], failure: Failure, before: Review) -> bool:
    """Whether the proposal changes the failed task's job, and the dry run finds no new error."""
    if MODEL_BLANK in proposal[0]:
        return True
    after = review_run(failure.run, proposal)
    if after.plan is None or not _faults(after) <= _faults(before):
        return False
    [task] = [task for task in after.plan.tasks if task.name == failure.task.name]
    if failure.is_preparing:
        was = list(preparing_jobs(failure.plan, [failure.task]))
        return list(preparing_jobs(after.plan, [task])) != was
    return job_of(after.plan, task) != job_of(failure.plan, failure.task)


def overrides_for(run: Run, task: str, element: Element, case: Case) -> list[str]:
    """The first proposal that helps. Empty if none does."""
    if case.mode is None or not case.mode.proposal:
        return []
    before = review_run(run)
    if before.plan is None:
        return []
    planned = [
        other for other in before.plan.tasks if task in (other.name, preparing_name(other.name))
    ]
    if not planned:
        return []
    evidence = "\n".join(line.text for line in case.evidence)
    failure = Failure(
        run, before.plan, planned[0], element, evidence, is_preparing=task != planned[0].name
    )
    for proposal in FIXES[case.mode.proposal](failure):
        if _helps(proposal, failure, before):
            return proposal
    return []
