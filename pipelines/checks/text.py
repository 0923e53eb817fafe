"""What is written in the recipe, whatever its tasks do."""

from collections.abc import Iterator

from common.errors import did_you_mean

from ..findings import Finding, Unchecked
from ..plan.plan import Plan
from ..recipe.secrets import Secret
from ..recipe.variables import REFERENCE
from .codes import READING, RETIRED, SILENCEABLE


def _variable_for(secret: Secret) -> str:
    if secret.value.startswith("hf_"):
        return "HF_TOKEN"
    return secret.name.lstrip("-").replace("-", "_").upper() or "MY_SECRET"


def no_secret_is_written(plan: Plan) -> Iterator[Finding]:
    """A recipe is copied into the run folder and its job scripts, and usually into git."""
    for secret, at in plan.recipe.secrets:
        what = "a value here"
        if secret.name:
            what = f"the value of {secret.name}"
        name = _variable_for(secret)
        yield Finding.of(
            secret.certain,
            "secret-in-recipe",
            f"{what} {'is' if secret.certain else 'looks like'} a secret, "
            "and would be written to the run's files",
            at,
            f"export it as {name}, and write <<env.{name}>> in its place",
        )


def secrets_are_set(plan: Plan) -> Iterator[Unchecked]:
    for name in plan.recipe.variables.kept:
        yield Unchecked(f"the environment variable {name}: a launch needs it")


def silenced_codes_exist(plan: Plan) -> Iterator[Finding]:
    for number, code in enumerate(plan.recipe.top.silence):
        at = plan.recipe.resolved.nearest(["silence", number]).at
        if code in READING:
            yield Finding.error("bad-value", f"{code} cannot be silenced", at, "fix its cause")
        elif code not in SILENCEABLE and code not in RETIRED:
            fix = did_you_mean(code, SILENCEABLE, "docs/checks.md lists the codes")
            yield Finding.error("bad-value", f"no finding has the code {code}", at, fix)


def on_end_is_plain_code(plan: Plan) -> Iterator[Finding]:
    """It is shell code, where a variable's value would be code too."""
    written = plan.recipe.layers.root.get("on_end")
    if written and REFERENCE.search(written.text):
        fix = "use $NAME: the command gets the launcher's environment"
        yield Finding.error("bad-value", "on_end takes no <<…>>", written.at, fix)
