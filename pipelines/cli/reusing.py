"""The review of a launch, which `--from RUN` may spare some of its tasks."""

import os
from argparse import Namespace
from collections.abc import Callable
from dataclasses import replace

from ..checks.codes import READING
from ..findings import Finding
from ..recipe.cluster import callers_site
from ..recipe.recipe import Recipe, resolve
from ..review import Review, review, review_file
from ..runs.destination import Destination
from ..runs.record import Reused
from ..runs.reuse import find_reuse, layers_with
from ..runs.run import Run, find_run
from ..stored_review import recipe_of
from .output import Output


def _own_recipe(source: Run, arguments: Namespace, findings: list[Finding]) -> Recipe:
    """A run's recipe as it was before any reuse, for a new run beside it."""
    beside = f"job_dir={os.path.dirname(os.path.dirname(source.folder))}"
    # A run that came from a laptop names the login node on which we now are.
    here = ["pipeline.slurm_config.host=null"] * (source.ssh is None)
    overrides, site = [beside, *here, *arguments.overrides], callers_site(arguments.cluster)
    return recipe_of(source, overrides, site, findings, before_reuse=True)


def review_launch(
    file: str | None, arguments: Namespace, place: Callable[[Recipe], Destination], output: Output
) -> tuple[Review, dict[str, Reused]]:
    """With no `file`, the recipe is that of the run."""
    source = find_run(arguments.source) if arguments.source else None
    if file or source is None:
        first = review_file(str(file), arguments.overrides, arguments.cluster, place)
    else:
        first = review(str(source.home), lambda found: _own_recipe(source, arguments, found), place)
    unread = any(f.code in READING and f.severity == "error" for f in first.findings)
    if source is None or (plan := first.plan) is None or unread:
        return first, {}
    reuse, recipe = find_reuse(plan, source), plan.recipe
    for name, reason in reuse.reasons.items():
        fate = f"runs: {reason}" if reason else f"is reused from {reuse.reused[name].run}"
        output.say(f"{name} {fate}")

    def load(findings: list[Finding]) -> Recipe:
        layers, environment = layers_with(reuse, plan, source), os.environ | recipe.variables.read
        changed = resolve(recipe.file, layers, recipe.site, environment, [])
        findings += [finding for finding in first.findings if finding.code == "unused-variable"]
        return replace(changed, name=recipe.name, before_reuse=recipe.layers.root)

    return review(first.file, load, lambda _: plan.destination), reuse.reused
