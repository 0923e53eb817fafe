"""Find each task's target, and the checkpoint behind it if that is in reach."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from common.targets.facts import Facts, cached_snapshot
from common.targets.families import base_name, short_name

from ..recipe.target import Target, stated_facts
from .staging import HUB, staging_folder
from .tasks import MODEL

if TYPE_CHECKING:
    from .plan import Plan


def _names(plan: "Plan") -> dict[str, str]:
    names: dict[str, str] = {}
    for task in plan.active:
        name = task.value(option := task.option_with(MODEL))
        # Training that names no model takes the one that made its input.
        maker = plan.feeder(task, "dump") or (task.live_engine and plan.feeder(task, "query"))
        if not task.gives(option) and maker:
            name = names.get(maker.name)
        if name:
            names[task.name] = os.path.normpath(name)
    return names


def _stated(name: str, names: list[str], plan: "Plan") -> Facts:
    """The block describes the model that its id names, or else the first in the chain."""
    block = plan.recipe.top.model
    if block is None:
        return Facts()
    named = (other for other in names if short_name(other) == short_name(block.id or "/"))
    described = next(named, names[0])
    if base_name(name) != base_name(described):
        return Facts()
    return stated_facts(block, with_weights=short_name(name) == short_name(described))


def _target(name: str, stated: Facts, plan: "Plan") -> Target:
    # A path on a remote site says nothing about the same path here, unless it is sent there.
    sent = name in plan.sent_inputs
    path = name if sent else plan.host_path(name)
    if not os.path.isabs(path):
        is_staged = plan.recipe.profile.offline and not plan.destination.ssh
        cache = {"HF_HUB_CACHE": f"{staging_folder(plan)}/{HUB}"} if is_staged else os.environ
        return Target.of(name, stated, cached_snapshot(path, cache), complete=False)
    in_reach = (sent or not plan.destination.ssh) and os.path.isfile(f"{path}/config.json")
    return Target.of(name, stated, Path(path) if in_reach else None, complete=True)


def find_targets(plan: "Plan") -> dict[str, Target]:
    by_task = _names(plan)
    names = list(dict.fromkeys(by_task.values()))
    targets = {name: _target(name, _stated(name, names, plan), plan) for name in names}
    return {task: targets[name] for task, name in by_task.items()}
