"""`resume`: submit what a run has not finished, with its own code and recipe."""

import time
from argparse import Namespace

from common.targets.twin.options import NOTES
from slurm_factory import paths

from ...findings import CommandError
from ...plan.chain import chain_of
from ...recipe.cluster import callers_site
from ...runs.resume import Resumption, plan_resume, prepare_resume
from ...runs.run import Run, find_run
from ...runs.status import RunStatus, read_status
from ...runs.stored_recipe import review_run
from ...runs.submit import submit
from ..launching import launchable
from ..output import Output, command_line
from ..render.follow import follow, see_through, stopping_on_interrupt

# A job that has just ended stays in the queue for a moment.
_SETTLE_SECONDS = 15


def _settled_status(run: Run, arguments: Namespace, output: Output) -> RunStatus:
    status = read_status(run)
    unchanged = not (arguments.overrides or arguments.update_code)
    if not status.ended and run.record.executor == "local" and unchanged:
        output.say("the run went on without its launcher; following it")
        with stopping_on_interrupt(run, output):
            status = follow(run, output)
    deadline = time.monotonic() + _SETTLE_SECONDS
    while status.ended and status.alive and time.monotonic() < deadline:
        time.sleep(0.5)
        status = read_status(run)
    if status.alive:
        watch, cancel = (command_line(name, str(run.home)) for name in ("status", "cancel"))
        raise CommandError(f"the run's jobs are still alive. See `{watch}`, or use `{cancel}`")
    return status


def _explain(resumption: Resumption, output: Output) -> None:
    for name in resumption.left_partial:
        output.say(
            f"{name} stays partial: a later stage has used it. --complete finishes it anyway"
        )
    for name, change in resumption.kept.items():
        output.say(f"{name} keeps its finished work, though {change}. --from redoes it", "yellow")
    for name, reason in resumption.obsolete.items():
        output.say(f"{name} must be redone: {reason}", "yellow")
    for name, elements in resumption.elements.items():
        output.say(f"to submit: {name}, elements {elements}")
    if not resumption.elements:
        output.say("nothing is left to submit")


def run(arguments: Namespace, output: Output) -> int:
    run = find_run(next(iter(arguments.words), None))
    with run.locked():
        run.reload()
        status = _settled_status(run, arguments, output)
        if run.record.mode == "rehearsal" and not (run.home / paths.TWIN / NOTES).exists():
            raise CommandError("this rehearsal never got its twin; start it again with --rehearse")
        review = review_run(run, arguments.overrides, callers_site(arguments.cluster))
        plan = launchable(review, output, arguments.force)
        if plan is None:
            return 2
        resumption = plan_resume(status, plan, arguments.complete)
        _explain(resumption, output)
        jobs = chain_of(plan, resumption.elements)
        if not (jobs or arguments.overrides or arguments.update_code):
            return see_through(run, output, detach=False)
        run.executor.verify(jobs)
        if not arguments.yes and (resumption.obsolete or (jobs and run.record.executor == "slurm")):
            aside = "Submit"
            if resumption.obsolete:
                aside = "Set that work aside and submit"
            output.confirm(f"{aside} {len(jobs)} jobs?")
        with stopping_on_interrupt(run, output):
            with run.submitting():
                for folder in prepare_resume(run, plan, resumption, arguments.update_code):
                    output.say(f"earlier output kept in {folder}")
                submit(run, plan, jobs)
            return see_through(run, output, plan.recipe.top.detach)
