"""What a recipe needs from the network, and where `fetch` puts it for nodes that have none."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from common.prompts.mix import sources_of
from common.prompts.sources import STAGING_VARIABLE, is_hub_name, prompts_name, staged_name
from slurm_factory import paths
from slurm_factory.containers import is_file

from ..findings import Place
from .destination import MIRROR
from .plan import HUB_CACHE, Plan
from .tasks import PlannedTask

HUB_VARIABLES = {"HF_HOME", "HF_HUB_CACHE"}
"""A task that sets one of these keeps its own cache of the Hub's files."""
_IMAGE_SUFFIXES = {"pyxis": ".sqsh", "apptainer": ".sif"}

Kind = Literal["weights", "adapter", "prompts", "image"]


@dataclass(frozen=True)
class Need:
    kind: Kind
    name: str
    mark: str
    """The file in the staging folder whose presence says that it is whole."""
    detail: str | None = None
    """A revision, a split, or a container runtime."""
    column: str | None = None
    max_broken_share: float = field(default=0, compare=False)


def asked_revision(plan: Plan, hub_id: str) -> str | None:
    block = plan.recipe.top.model
    first = next((target.name.removeprefix(f"{MIRROR}/") for target in plan.targets.values()), None)
    if block and hub_id == (block.id or first):
        return block.revision
    return None


def weights_need(plan: Plan, hub_id: str) -> Need:
    revision = asked_revision(plan, hub_id)
    mark = staged_name("weights", f"{hub_id} {revision or 'main'}")
    return Need("weights", hub_id, mark, revision)


def image_need(plan: Plan, task: PlannedTask) -> Need | None:
    container = plan.container(task)
    if container is None or is_file(container.image):
        return None
    mark = staged_name(paths.IMAGES, container.image, _IMAGE_SUFFIXES[container.runtime])
    return Need("image", container.image, mark, container.runtime)


def _prompts_needs(task: PlannedTask, data: str, source: str) -> Iterator[Need]:
    """A mix may name one data set several times, with other splits or columns."""
    share = task.value("max_broken_share") or 0
    for entry in sources_of(data, task.value("data_split"), task.value("column")):
        if entry.source == source:
            mark = prompts_name(source, entry.split, entry.column)
            yield Need("prompts", source, mark, entry.split, entry.column, share)


def needs_of(plan: Plan, task: PlannedTask) -> Iterator[tuple[Need, Place]]:
    """Each with the line that asks for it."""
    has_own_cache = HUB_VARIABLES & set(task.environment)
    for option, written in dict.fromkeys(task.needs):
        path, kinds = plan.host_path(written), option.kinds
        at = task.source_of(option.name)
        if "prompts" in kinds and is_hub_name(path):
            for need in _prompts_needs(task, task.value(option.name), written):
                yield need, at
        elif "adapter" in kinds and is_hub_name(path) and not has_own_cache:
            yield Need("adapter", path, staged_name("adapters", path)), at
        elif {"model", "draft"} & set(kinds) and path[:1] not in "/.~" and not has_own_cache:
            yield weights_need(plan, path), at
    image = image_need(plan, task)
    if image:
        yield image, task.source.place_of("slurm_config", "container")


def offline_environment(plan: Plan, task: PlannedTask) -> dict[str, str]:
    if not plan.recipe.profile.offline:
        return {}
    folder = plan.staging_folder
    environment = {"HF_HUB_OFFLINE": "1", STAGING_VARIABLE: folder}
    if not HUB_VARIABLES & set(task.environment):
        environment["HF_HUB_CACHE"] = f"{folder}/{HUB_CACHE}"
    return environment


def requirements_of(plan: Plan, task: PlannedTask) -> list[str]:
    """Staged prompts are JSONL, so an offline step needs nothing to read a Hub data set."""
    is_staged = plan.recipe.profile.offline and task.step is not None
    return [name for name in task.source.settings.reqs if not (is_staged and name == "datasets")]
