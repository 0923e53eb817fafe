"""The straight line from a recipe's text to a plan and its findings. It has no side effects."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from slurm_factory.sites import LocalSite

from .checks.table import run_checks
from .findings import Finding, RecipeError, has_errors
from .recipe.cluster import read_site
from .recipe.layers import read_layers
from .recipe.recipe import Recipe, resolve
from .runs.destination import Destination, ExecutorName, job_dir_of, mirror_of, ssh_site
from .runs.plan import Plan

PLACEHOLDER_ID = "RUN_ID"


@dataclass
class Review:
    """`plan` is None if the recipe could not be resolved."""

    file: str
    plan: Plan | None = None
    findings: list[Finding] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return not has_errors(self.findings)


def destination_of(
    recipe: Recipe, executor: ExecutorName, run_id: str = PLACEHOLDER_ID
) -> Destination:
    """A remote folder may still be relative: only its site can say to what."""
    ssh = ssh_site(recipe) if executor == "slurm" else None
    job_dir = job_dir_of(recipe) if ssh else LocalSite().absolute(job_dir_of(recipe))
    folder = os.path.join(job_dir, recipe.name, run_id)
    return Destination(executor, folder, mirror_of(recipe, remote=ssh is not None), ssh)


def _tidied(findings: list[Finding], recipe: Recipe | None) -> list[Finding]:
    """Each fault once, at a line of the user's, and without the faults that only follow from it."""
    unresolved = recipe.variables.unresolved if recipe else set()
    causes = ("unresolved-variable", "malformed-variable", "syntax")
    kept: dict[object, Finding] = {}
    for finding in findings:
        if finding.at in unresolved and finding.code not in causes:
            continue
        placed = (
            replace(finding, at=recipe.resolved.at) if recipe and finding.at.built_in else finding
        )
        kept.setdefault((placed.at, placed.code, placed.message.split(": ", 1)[-1]), placed)
    return sorted(kept.values(), key=lambda f: (f.severity != "error", f.at.file, f.at.line))


def review(
    file: str, load: Callable[[list[Finding]], Recipe], place: Callable[[Recipe], Destination]
) -> Review:
    findings: list[Finding] = []
    try:
        recipe = load(findings)
    except RecipeError as error:
        return Review(file, None, _tidied(findings + error.findings, None))
    plan = Plan.of(recipe, place(recipe))
    return Review(file, plan, _tidied(findings + run_checks(plan), recipe))


def review_file(
    file: str, overrides: Sequence[str], cluster: str | None, place: Callable[[Recipe], Destination]
) -> Review:
    def load(findings: list[Finding]) -> Recipe:
        layers = read_layers(file, overrides, findings)
        return resolve(file, layers, read_site(cluster, os.environ, findings), os.environ, findings)

    return review(file, load, place)


def missing_secrets(plan: Plan) -> list[Finding]:
    """Only a launch needs them: a dry run in CI has no secrets."""
    return [
        Finding.error(
            "unresolved-variable",
            f"the environment variable {name} is not set",
            at,
            f"export {name}",
        )
        for name, at in plan.recipe.variables.kept.items()
        if not os.environ.get(name)
    ]
