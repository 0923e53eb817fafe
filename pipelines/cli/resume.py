"""`resume`: submit what a run has not finished, with its own code and recipe."""

import time
from argparse import Namespace

from common.steps.twin.options import NOTES
from slurm_factory import paths

from ..findings import CommandError
from ..recipe.cluster import callers_site
from ..runs.on_end import with_ending
from ..runs.plan import Plan
from ..runs.readers import read_by_others
from ..runs.resume import Resumption, plan_resume, set_aside
from ..runs.run import Run, find_run
from ..runs.snapshot import code_files, input_files, task_files
from ..runs.status import RunStatus, read_status
from ..runs.submit import submit
from ..stored_review import review_run
from .follow import follow, see_through, stopping_on_interrupt
from .output import Output, command_line
from .start import launchable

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


def _spare_readers(run: Run, resumption: Resumption) -> None:
    read = read_by_others(run) if resumption.stale_folders else {}
    if shared := [folder for folder in resumption.stale_folders if folder in read]:
        raise CommandError(
            f"this would replace {shared[0]}, which the run {read[shared[0]]} reads. "
            f"Start a new run instead: {command_line('--from', str(run.home))} KEY=VALUE"
        )


def _explain(resumption: Resumption, output: Output) -> None:
    for name in resumption.left_partial:
        output.say(
            f"{name} stays partial: a later stage has used it. --complete finishes it anyway"
        )
    for name, reason in resumption.obsolete.items():
        output.say(f"{name} must be redone: {reason}", "yellow")
    for name, elements in resumption.elements.items():
        output.say(f"to submit: {name}, elements {elements}")
    if not resumption.elements:
        output.say("nothing is left to submit")


def _apply(run: Run, plan: Plan, resumption: Resumption, update_code: bool, output: Output) -> None:
    new = {n: content for n, content in task_files(plan).items() if n not in plan.destination.kept}
    run.site.write(run.folder, (code_files(plan) if update_code else new) | input_files(plan))
    for folder in set_aside(run, resumption):
        output.say(f"earlier output kept in {folder}")
    run.record = resumption.record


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
        _spare_readers(run, resumption)
        _explain(resumption, output)
        jobs = with_ending(plan, plan.chain(resumption.elements))
        if not (jobs or arguments.overrides or arguments.update_code):
            return see_through(run, output, detach=False)
        run.executor.verify(jobs)
        if not arguments.yes and (resumption.obsolete or (jobs and run.record.executor == "slurm")):
            aside = "Set that work aside and submit" if resumption.obsolete else "Submit"
            output.confirm(f"{aside} {len(jobs)} jobs?")
        with stopping_on_interrupt(run, output):
            with run.submitting():
                _apply(run, plan, resumption, arguments.update_code, output)
                submit(run, plan, jobs)
            return see_through(run, output, plan.recipe.top.detach)
