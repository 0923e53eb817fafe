"""A trial: the real model on the real cluster, with a few dozen samples and short time limits."""

import os
from typing import Any

from slurm_factory.arrays import Array
from slurm_factory.settings import seconds_of

from ..recipe.layers import Layers
from ..recipe.merge import merge
from ..recipe.nodes import Node
from ..recipe.recipe import resolve
from .plan import Plan
from .relocation import Relocation
from .tasks import PlannedTask

SAMPLES = 48
_STEPS = 30
_REQUESTS = 4
_ANSWER_TOKENS = 256
# Enough to load a very large model from a shared file system.
_MINUTES = 45


def _sizes(task: PlannedTask, plan: Plan) -> dict[str, object]:
    if task.step_name == "query":
        shards = dict.fromkeys(("num_shards", "shard_id", "shard_id_begin", "shard_id_step"))
        return shards | {"trial_samples": SAMPLES, "part_size": SAMPLES}
    if task.step_name == "dump" and not plan.feeder(task, "query"):
        return {"debug_max_num_conversations": SAMPLES}
    if task.step_name == "train":
        steps = {"max_steps": _STEPS, "ar_validate_steps": 0, "warmup_steps": None}
        few = task.value("data.data_path") and not plan.feeder(task, "query")
        data = {"data": {"num_samples": SAMPLES}} if few else {}
        return {"training": steps | {"report_to": None}, **data}
    if task.step_name == "bench":
        return {
            "num_requests": min(task.value("num_requests"), _REQUESTS),
            "output_length": min(task.value("output_length"), _ANSWER_TOKENS),
            "min_acceptance_length": None,
            "min_speedup": None,
            "upload_to": None,
        }
    return {}


def plan_trial(plan: Plan) -> Plan:
    """The recipe, with a layer of small sizes on top. Users' own scripts run as they are."""
    relocation, tasks = Relocation(plan), {}
    for task in (task for task in plan.active if task.options):
        limit = min((seconds_of(task.source.slurm.time) or 2**31) // 60 or 1, _MINUTES)
        tasks[task.name] = {
            "args": _sizes(task, plan) | relocation.of(task),
            "slurm_config": {"array": 0, "time": limit},
        }
    recipe, layers = plan.recipe, plan.recipe.layers
    root = merge(layers.root, Node.of({"pipeline": tasks}, layers.root.at))
    # The recipe's findings have been shown, and this layer adds none.
    small = resolve(recipe.file, Layers(root, layers.bases), recipe.site, os.environ, [])
    return Plan.of(small, plan.destination)


def full_run(plan: Plan) -> dict[str, dict[str, Any]]:
    """What the forecast needs to know about the recipe as it was written."""
    sizes = ("training.max_steps", "training.num_train_epochs", "num_requests", "output_length")
    return {
        task.name: {
            "limit_seconds": seconds_of(task.source.slurm.time),
            "elements": len(Array.parse(task.source.slurm.array).indices),
            **{name: task.value(name) for name in sizes},
        }
        for task in plan.active
        if task.options
    }
