"""With `offline: true`, nothing inside a job may need the network."""

import os
from collections.abc import Iterator

from common.options.declaration import NeedsNetwork, options_of
from slurm_factory.errors import SiteError
from slurm_factory.sites import LocalSite

from ..findings import Finding, Result, Unchecked
from ..plan.destination import MIRROR, is_under
from ..plan.plan import Plan
from ..plan.staging import needs_of, requirements_of
from ..plan.tasks import PlannedTask

_LOCAL_INDEX = {"PIP_NO_INDEX", "PIP_INDEX_URL", "UV_DEFAULT_INDEX", "UV_INDEX_URL"}
_FETCH = "run `fetch` on the login node, with this recipe, profile and overrides"


def downloads_are_staged(plan: Plan) -> Iterator[Result]:
    if not plan.recipe.profile.offline:
        return
    wanted = [(task, *pair) for task in plan.active for pair in needs_of(plan, task)]
    site, folder = plan.destination.ssh or LocalSite(), plan.staging_folder
    try:
        found = {}
        if wanted:
            found = site.sizes(".", {f"{folder}/{need.mark}" for _, need, _ in wanted})
    except (SiteError, PermissionError) as error:
        yield Unchecked(f"what is staged in {folder}: {error}")
        return
    for task, need, at in wanted:
        if f"{folder}/{need.mark}" not in found:
            message = f"{task.name} would download the {need.kind} {need.name}, and is offline"
            yield Finding.error("needs-network", message, at, _FETCH)


def _wishes(task: PlannedTask, plan: Plan) -> Iterator[tuple[str, str, str]]:
    """An option, what it needs the network for, and the fix."""
    if task.declaration:
        declared = options_of(task.declaration)
    else:
        declared = ()
    for option in declared:
        need = option.mark(NeedsNetwork)
        if need and task.value(option.name):
            yield option.name, need.what, need.fix
    mode = plan.environment(task).get("WANDB_MODE")
    is_local = mode in ("offline", "disabled") or "WANDB_BASE_URL" in task.environment
    if task.value("training.report_to") == "wandb" and not is_local:
        yield "training.report_to", "report to W&B", "set pipeline.environment.WANDB_MODE=offline"


def task_works_offline(task: PlannedTask, plan: Plan) -> Iterator[Result]:
    if not plan.recipe.profile.offline:
        return
    for name, wish, fix in _wishes(task, plan):
        message = f"{task.name} would {wish}, and is offline"
        yield Finding.error("needs-network", message, task.source_of(name), fix)
    words, file = requirements_of(plan, task), task.source.settings.reqs_file
    is_local = "--no-index" in words or _LOCAL_INDEX & set(task.environment)
    if (words or file) and not is_local:
        yield Finding.error(
            "needs-network",
            f"{task.name} would install {', '.join(words) or file} from an index, and is offline",
            task.source.place_of("reqs" if words else "reqs_file"),
            "put them in the image, or bring their wheels and add --no-index --find-links=FOLDER",
        )
    mirror = plan.destination.mirror
    if mirror and os.path.isdir(mirror):
        for option, path in task.needs:
            if is_under(path, MIRROR) and not (
                plan.destination.ssh or os.path.exists(plan.host_path(path))
            ):
                message = f"{task.name} reads {path}, which the mirror {mirror} lacks"
                yield Finding.error("needs-network", message, task.source_of(option.name), _FETCH)
    if task.step is None:
        yield Unchecked("whether your own script needs the network")
