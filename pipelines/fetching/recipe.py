"""Fetch all that the jobs of one recipe would download."""

import fcntl
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from common.formats.atomic import publishing
from common.prompts.prompt_set import PromptSet
from slurm_factory.sites import LocalSite

from ..plan.destination import MIRROR, is_under
from ..plan.plan import HUB_CACHE, Plan
from ..plan.staging import HUB_VARIABLES, Need, asked_revision, needs_of
from ..runs.teams import share_folder, sharing
from .downloads import fetch_adapter, fetch_image, fetch_prompts, fetch_weights

_IN_HUB_CACHE = ("weights", "adapter")


@contextmanager
def _alone(folder: Path, say: Callable[[str], None]) -> Iterator[None]:
    with (folder / ".lock").open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            say(f"waiting for another fetch into {folder}")
            fcntl.flock(lock, fcntl.LOCK_EX)
        except OSError:
            pass  # Some shared file systems have no locks.
        yield


def _into_hub_cache(need: Need, cache: Path | None) -> Path:
    if need.kind == "adapter":
        return fetch_adapter(need.name, cache)
    return fetch_weights(need.name, need.detail, cache_dir=cache)


def _fetch(need: Need, folder: Path, say: Callable[[str], None]) -> None:
    mark = folder / need.mark
    mark.parent.mkdir(exist_ok=True)
    if need.kind in _IN_HUB_CACHE:
        commit = _into_hub_cache(need, folder / HUB_CACHE).name
        with publishing(mark) as temporary:
            temporary.write_text(commit + "\n")
    elif need.kind == "prompts":
        prompts = PromptSet(need.name, need.detail, column=need.column)
        fetch_prompts(prompts, mark, need.max_broken_share, say)
    else:
        fetch_image(need.name, need.detail, mark)


def _missing_in_mirror(plan: Plan) -> dict[str, Path]:
    paths = (
        path
        for task in plan.active
        for option, path in task.needs
        if {"model", "draft"} & set(option.kinds)
    )
    mirrored = (p for p in paths if plan.destination.mirror and is_under(p, MIRROR))
    folders = {p.removeprefix(f"{MIRROR}/"): Path(plan.host_path(p)) for p in mirrored}
    return {hub_id: folder for hub_id, folder in folders.items() if not folder.exists()}


def _online_hub_cache(plan: Plan) -> Path | None:
    """Where jobs with a network look for weights, if that is not where this process does."""
    if HUB_VARIABLES & os.environ.keys() or not any(map(plan.container, plan.active)):
        return None
    home = Path(plan.containers_hub_home)
    home.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    return home / HUB_CACHE


def _fetch_all(plan: Plan, folder: Path, say: Callable[[str], None]) -> Iterator[dict[str, str]]:
    for hub_id, home in _missing_in_mirror(plan).items():
        say(f"fetching the weights {hub_id}")
        partial = home.with_name(f".{home.name}.partial")
        fetch_weights(hub_id, asked_revision(plan, hub_id), local_dir=partial).replace(home)
        yield {"kind": "weights", "name": hub_id, "path": str(home)}
    for need in dict.fromkeys(need for task in plan.active for need, _ in needs_of(plan, task)):
        path = folder / need.mark
        if need.kind in _IN_HUB_CACHE and not plan.recipe.profile.offline:
            cache = _online_hub_cache(plan)
            place = cache or "the usual cache of the Hub"
            say(f"fetching the {need.kind} {need.name}, into {place}")
            path = _into_hub_cache(need, cache)
        elif path.exists():
            say(f"already staged: the {need.kind} {need.name}")
        else:
            say(f"fetching the {need.kind} {need.name}")
            _fetch(need, folder, say)
        yield {"kind": need.kind, "name": need.name, "path": str(path)}


def fetch_recipe(plan: Plan, say: Callable[[str], None]) -> list[dict[str, str]]:
    """Gives the `kind`, `name` and `path` of each thing that is now in place."""
    profile, folder = plan.recipe.profile, Path(plan.staging_folder)
    with sharing(profile.group_writable):
        share_folder(LocalSite(), str(folder), profile.group_writable, profile.group)
        with _alone(folder, say):
            return list(_fetch_all(plan, folder, say))
