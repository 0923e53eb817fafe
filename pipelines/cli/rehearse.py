"""`--rehearse`: check each recipe as a dry run does, then run it here on a twin."""

import os
from argparse import Namespace
from collections import Counter
from dataclasses import replace

from slurm_factory.sites import LocalSite

from ..findings import CommandError
from ..review import destination_of, review_file
from ..runs.destination import DEFAULT_JOB_DIR, Destination
from ..runs.rehearsal import plan_rehearsal
from ..runs.submit import new_run, new_run_id
from ..triage.recording import model_of
from .dryrun import show_findings, show_review
from .output import Output
from .start import carry_out


def _rehearse(file: str, arguments: Namespace, output: Output) -> int:
    review = review_file(
        file, arguments.overrides, arguments.cluster, lambda r: destination_of(r, "slurm")
    )
    review.strict = arguments.strict
    output.secrets |= review.secrets
    if review.plan is None or not (review.ok or arguments.force):
        show_review(review, output, chain=False)
        return 2
    show_findings(review.findings, output)
    # The profile's folders are those of the cluster, which this machine need not be part of.
    site = review.plan.destination
    mirror = site.mirror if site.mirror and os.path.isdir(site.mirror) else None
    original = replace(review.plan, destination=replace(site, ssh=None, mirror=mirror))
    recipe = original.recipe
    job_dir = LocalSite().absolute(recipe.top.job_dir or DEFAULT_JOB_DIR)
    here = Destination("local", os.path.join(job_dir, recipe.name, new_run_id()), mirror=None)
    plan, jobs = plan_rehearsal(original, here)
    run = new_run(plan)
    run.record.mode, run.record.target = "rehearsal", model_of(original)
    return carry_out(run, plan, jobs, output, recipe.top.detach)


def rehearse(files: list[str], arguments: Namespace, output: Output) -> int:
    statuses = {}
    for file in files:
        output.say(f"rehearsing {file}", "bold")
        try:
            statuses[file] = _rehearse(file, arguments, output)
        except CommandError as error:
            output.error(f"{file}: {error}")
            statuses[file] = 2
        output.say()
    if len(files) > 1:
        output.say(f"{Counter(statuses.values())[0]} of {len(files)} recipes passed", "bold")
        for file in (file for file, status in statuses.items() if status):
            output.say(f"failed: {file}", "red")
    return max(statuses.values())
