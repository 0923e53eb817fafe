"""`fetch`: download on the login node all that a recipe's jobs would."""

import fcntl
import shutil
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path

from common.data.atomic import publishing
from common.data.prompts import PromptSet
from common.errors import StepError
from common.options.declaration import Reads
from slurm_factory.sites import LocalSite

from ..fetching.hub import fetch_prompts, fetch_weights
from ..fetching.others import fetch_image, fetch_vocabulary
from ..findings import CommandError
from ..review import destination_of, review_file
from ..runs.destination import MIRROR, is_under, ssh_site
from ..runs.plan import Plan
from ..runs.sharing import share_folder, sharing
from ..runs.staging import HUB, Need, asked_revision, needs_of, staging_folder
from .dryrun import show_review
from .output import Output


@contextmanager
def _alone(folder: Path, output: Output) -> Iterator[None]:
    with (folder / ".lock").open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            output.say(f"waiting for another fetch into {folder}")
            fcntl.flock(lock, fcntl.LOCK_EX)
        except OSError:
            pass  # Some shared file systems have no locks.
        yield


def _fetch(need: Need, folder: Path, output: Output) -> None:
    mark = folder / need.mark
    mark.parent.mkdir(exist_ok=True)
    if need.kind == "weights":
        commit = fetch_weights(need.name, need.detail, cache_dir=folder / HUB).name
        with publishing(mark) as temporary:
            temporary.write_text(commit + "\n")
    elif need.kind == "prompts":
        fetch_prompts(PromptSet(need.name, need.detail), mark, need.max_broken_share, output.say)
    elif need.kind == "vocabulary":
        fetch_vocabulary(mark)
    else:
        fetch_image(need.name, need.detail, mark)


def _missing_in_mirror(plan: Plan) -> dict[str, Path]:
    paths = (
        path
        for task in plan.active
        for option, path in task.needs
        if {"model", "draft"} & set((option.mark(Reads) or Reads(())).kinds)
    )
    mirrored = (p for p in paths if plan.destination.mirror and is_under(p, MIRROR))
    folders = {p.removeprefix(f"{MIRROR}/"): Path(plan.host_path(p)) for p in mirrored}
    return {hub_id: folder for hub_id, folder in folders.items() if not folder.exists()}


def _fetch_all(plan: Plan, folder: Path, output: Output) -> Iterator[dict[str, str]]:
    for hub_id, home in _missing_in_mirror(plan).items():
        output.say(f"fetching the weights {hub_id}")
        partial = home.with_name(f".{home.name}.partial")
        fetch_weights(hub_id, asked_revision(plan, hub_id), local_dir=partial).replace(home)
        yield {"kind": "weights", "name": hub_id, "path": str(home)}
    for need in dict.fromkeys(need for task in plan.active for need, _ in needs_of(plan, task)):
        path = folder / need.mark
        if need.kind == "weights" and not plan.recipe.profile.offline:
            output.say(f"fetching the weights {need.name}, into the Hub's usual cache")
            path = fetch_weights(need.name, need.detail)
        elif path.exists():
            output.say(f"already staged: the {need.kind} {need.name}")
        else:
            output.say(f"fetching the {need.kind} {need.name}")
            _fetch(need, folder, output)
        yield {"kind": need.kind, "name": need.name, "path": str(path)}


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
    if (plan := review.plan) is None or not review.ok:
        show_review(review, output, chain=False)
        return 2
    profile, folder = plan.recipe.profile, Path(staging_folder(plan))
    if ssh_site(plan.recipe) and not shutil.which("sbatch"):
        raise CommandError("fetch downloads to this machine: run it on the login node")
    try:
        with sharing(profile.group_writable), redirect_stdout(sys.stderr):
            share_folder(LocalSite(), str(folder), profile.group_writable, profile.group)
            with _alone(folder, output):
                staged = list(_fetch_all(plan, folder, output))
    except StepError as error:
        raise OSError(str(error)) from None
    if not profile.offline and any(each["kind"] != "weights" for each in staged):
        output.say(f"jobs use {folder} only with `offline: true` in the profile", "yellow")
    output.say("all is fetched")
    output.data({"recipe": review.file, "staged": staged})
    return 0
