"""A trial: the real model on the real cluster, with a few dozen samples and short time limits."""

import os
from typing import Any

from slurm_factory.arrays import Array
from slurm_factory.settings import seconds_of

from ..recipe.layers import Layers
from ..recipe.merge import merge
from ..recipe.nodes import Node
from ..recipe.recipe import resolve
from .plan import Plan, Relocation

# Enough to load a very large model from a shared file system.
_MINUTES = 45


def plan_trial(plan: Plan) -> Plan:
    """The recipe, with a layer of small sizes on top. Users' own scripts run as they are."""
    relocation, tasks = Relocation(plan), {}
    for task in plan.active:
        if task.options is None:
            continue
        follows_a_query = plan.producer(task, "conversations") is not None
        sizes = task.options.trial_values(task.parsed.settled, follows_a_query)
        limit = min((seconds_of(task.source.slurm.time) or 2**31) // 60 or 1, _MINUTES)
        tasks[task.name] = {
            "args": sizes | relocation.of(task),
            "slurm_config": {"array": 0, "time": limit},
        }
    recipe, layers = plan.recipe, plan.recipe.layers
    root = merge(layers.root, Node.of({"pipeline": tasks}, layers.root.at))
    # The recipe's findings have been shown, and this layer adds none.
    small = resolve(recipe.file, Layers(root, layers.bases), recipe.site, os.environ, [])
    return Plan.of(small, plan.destination)


def full_run(plan: Plan) -> dict[str, dict[str, Any]]:
    """What the forecast needs to know about the recipe as it was written."""
    return {
        task.name: {
            "limit_seconds": seconds_of(task.source.slurm.time),
            "elements": len(Array.parse(task.source.slurm.array).indices),
            **{name: task.value(name) for name in task.options.forecast_options},
        }
        for task in plan.active
        if task.options
    }
