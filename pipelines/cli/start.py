"""Start a new run."""

from argparse import Namespace
from dataclasses import replace

from slurm_factory.jobs import Job
from slurm_factory.slurm import controller_answers

from ..recipe.recipe import Recipe
from ..review import Review, destination_of, obstacles
from ..runs.destination import Destination, ExecutorName, ssh_site
from ..runs.on_end import with_ending
from ..runs.plan import Plan
from ..runs.readers import announce
from ..runs.run import Run, find_run, remember_as_latest
from ..runs.sharing import sharing
from ..runs.submit import create_folder, new_run, new_run_id, submit
from ..runs.trial import full_run, plan_trial
from .dryrun import show_chain, show_findings, show_review
from .follow import see_through, stopping_on_interrupt
from .output import Output
from .reusing import review_launch


def _executor(recipe: Recipe, arguments: Namespace) -> tuple[ExecutorName, str]:
    if arguments.executor:
        return arguments.executor, "as asked"
    if arguments.source and not arguments.words:
        return find_run(arguments.source).record.executor, "as in that run"
    if arguments.cluster:
        return "slurm", f"profile {arguments.cluster}"
    if ssh := ssh_site(recipe):
        return "slurm", f"host {ssh.host}"
    return (
        ("slurm", "its controller answers") if controller_answers() else ("local", "no Slurm found")
    )


def launchable(review: Review, output: Output, force: bool = False) -> Plan | None:
    """Shows the findings, and gives the plan if none of them stands in its way."""
    output.secrets |= review.secrets
    in_the_way = obstacles(review.plan) if review.plan else []
    review.findings += in_the_way
    if in_the_way or review.plan is None or not (review.ok or force):
        show_review(review, output, chain=False)
        return None
    show_findings(review.findings, output)
    return review.plan


def start(file: str | None, arguments: Namespace, output: Output) -> int:
    def place(recipe: Recipe) -> Destination:
        executor, reason = _executor(recipe, arguments)
        output.say(f"executor: {executor} ({reason})")
        return destination_of(recipe, executor, new_run_id())

    review, reused = review_launch(file, arguments, place, output)
    review.strict = arguments.strict
    plan = launchable(review, output, arguments.force)
    if plan is None:
        return 2
    where = plan.destination
    if where.ssh:
        plan = replace(plan, destination=replace(where, folder=where.ssh.absolute(where.folder)))
    full, plan = plan, plan_trial(plan) if arguments.trial else plan
    run, jobs = new_run(plan), with_ending(plan, plan.chain())
    run.record.reused = reused
    if arguments.trial:
        run.record.mode, run.record.full_run = "trial", full_run(full)
    asks = where.executor == "slurm" and jobs and not arguments.yes
    if asks or arguments.verbose:
        show_chain(plan, jobs, output, arguments.verbose)
    run.executor.verify(jobs)
    if asks:
        output.confirm(f"Submit {len(jobs)} jobs?")
    return carry_out(run, plan, jobs, output, plan.recipe.top.detach)


def carry_out(run: Run, plan: Plan, jobs: list[Job], output: Output, detach: bool) -> int:
    with sharing(run.record.group_writable):
        create_folder(run, plan)
        for folder in announce(run):
            output.say(f"warning: `clean` may not know that this run reads {folder}", "yellow")
    remember_as_latest(run)
    with run.locked(), stopping_on_interrupt(run, output):
        with run.submitting():
            submit(run, plan, jobs)
        output.say(f"run: {run.home}")
        return see_through(run, output, detach)
