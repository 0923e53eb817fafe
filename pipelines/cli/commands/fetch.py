"""`fetch`: download on the login node all that a recipe's jobs would."""

import shutil
import sys
from argparse import Namespace
from contextlib import redirect_stdout
from pathlib import Path

from common.errors import StepError

from ...checks.review import destination_of, review_file
from ...fetching.recipe import fetch_recipe
from ...findings import CommandError
from ...plan.destination import ssh_site
from ..output import Output
from ..render.review import show_review


def run(arguments: Namespace, output: Output) -> int:
    if not arguments.words:
        raise CommandError("name a recipe: fetch RECIPE")
    review = review_file(
        arguments.words[0],
        arguments.overrides,
        arguments.cluster,
        lambda recipe: destination_of(recipe, "slurm", here=True),
    )
    review.findings = [finding for finding in review.findings if finding.code != "needs-network"]
    plan = review.plan
    if plan is None or not review.ok:
        show_review(review, output, chain=False)
        return 2
    profile, folder = plan.recipe.profile, Path(plan.staging_folder)
    if ssh_site(plan.recipe) and not shutil.which("sbatch"):
        raise CommandError("fetch downloads to this machine: run it on the login node")
    try:
        with redirect_stdout(sys.stderr):
            staged = fetch_recipe(plan, output.say)
    except StepError as error:
        raise OSError(str(error)) from None
    if not profile.offline and any(each["kind"] == "prompts" for each in staged):
        output.say(
            f"jobs read the prompts in {folder} only with `offline: true` in the profile", "yellow"
        )
    output.say("all is fetched")
    output.data({"recipe": review.file, "staged": staged})
    return 0
