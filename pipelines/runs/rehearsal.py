"""A rehearsal: the recipe's own tasks, here, on transformers, with a twin and small sizes."""

import json
import os
from dataclasses import replace
from typing import Any

from common.drafts.table import ALGORITHMS
from common.options.declaration import Reads
from common.steps.dump.options import stored_layers
from common.steps.table import SCRIPTS
from common.steps.twin.options import MAX_LENGTH, MODEL, PROMPTS
from slurm_factory import paths
from slurm_factory.jobs import Job

from ..bundled import CODE_ROOT
from ..findings import CommandError, Finding
from ..recipe.layers import Layers
from ..recipe.nodes import Node
from ..recipe.recipe import resolve
from .destination import Destination
from .plan import Plan
from .relocation import Relocation
from .tasks import PlannedTask

_ANSWER_TOKENS = 16
_WRITTEN_PROMPTS = 8
# They would not fit the twin.
_STARTING_DRAFTS = ("model.draft_name_or_path", "before_model_dir")
_NO_ENGINE_SIZES = dict.fromkeys(
    ("tensor_parallel_size", "expert_parallel_size", "mm_processor_kwargs")
)

# By step. None takes the recipe's value away.
_SMALL: dict[str, dict[str, object]] = {
    "query": {
        **dict.fromkeys(
            ("num_samples", "num_shards", "shard_id", "shard_id_begin", "shard_id_step")
        ),
        **_NO_ENGINE_SIZES,
        **dict.fromkeys(("data_split", "server_url")),
        "max_tokens": _ANSWER_TOKENS,
        "max_total_length": MAX_LENGTH,
        "part_size": 8,
        "max_truncated_share": None,
    },
    "dump": {
        **_NO_ENGINE_SIZES,
        "data_split": None,
        "max_seq_len": MAX_LENGTH,
        "max_gb": None,
        "max_truncated_share": 1,
    },
    "train": {
        **{f"training.{key}": None for key in ("warmup_steps", "report_to", "logging_steps")},
        **dict.fromkeys(("data.engine", "data.engine_gpus", "data.engine_args")),
        "data.held_out_share": 0.25,
        "data.max_truncated_share": 1,
        "training.max_steps": 20,
        "training.ar_validate_steps": 10,
        "training.training_seq_len": MAX_LENGTH,
        "training.per_device_train_batch_size": 1,
        "training.gradient_accumulation_steps": 1,
    },
    "bench": {
        **dict.fromkeys(("min_acceptance_length", "min_speedup", "data_split", "upload_to")),
        **dict.fromkeys(("eagle_topk", "num_draft_tokens", "multi_layer_eagle")),
        **_NO_ENGINE_SIZES,
        "engine": "hf",
        "num_requests": 2,
        "search": False,
        "concurrency": 1,
        "output_length": _ANSWER_TOKENS,
        "max_seq_len": MAX_LENGTH,
    },
}


def _inputs(task: PlannedTask, made: dict[str, str], twin: str) -> dict[str, object]:
    replaced: dict[str, object] = {}
    for option, path in task.paths(Reads):
        kinds = (option.mark(Reads) or Reads(())).kinds
        if "model" in kinds:
            replaced[option.name] = f"{twin}/{MODEL}"
        elif "prompts" in kinds:
            replaced[option.name] = f"{twin}/{PROMPTS}"
        elif "media" in kinds or (option.name in _STARTING_DRAFTS and option.name not in made):
            replaced[option.name] = None
        elif "file" in kinds:
            replaced[option.name] = path if os.path.isfile(path) else None
        elif option.name not in made:
            raise CommandError(
                f"{task.name} reads {path}, which no task of this recipe makes, so it cannot be "
                "rehearsed on a twin. Skip that task, or rehearse the whole chain"
            )
    return replaced | made


def _small_task(task: PlannedTask, relocation: Relocation, twin: str) -> dict[str, object]:
    """A user's own script may need the cluster, or change things on it. It is not run."""
    if task.step is None or task.skipped or task.step_name not in _SMALL:
        return {"inline": "true", "skip": True}
    values = task.parsed.values | _SMALL[task.step_name] | _inputs(task, relocation.of(task), twin)
    if task.step_name == "train":
        algorithm = ALGORITHMS[str(task.algorithm)]
        small = algorithm.options.in_a_rehearsal
        values |= {f"{algorithm.option_group}.{name}": value for name, value in small.items()}
    if written := task.value("write_prompts"):
        values["write_prompts"] = min(written, _WRITTEN_PROMPTS)
    if listed := stored_layers(str(values.get("aux_layers", "")), None):
        values["aux_layers"] = ",".join(map(str, range(min(len(listed), 5))))
    on_hf = (name for name, s in SCRIPTS.items() if (s.step, s.variant) == (task.step_name, "hf"))
    script = next(on_hf, str(task.script))
    if unsupported := SCRIPTS[script].options.unsupported(values | {"engine": "hf"}):
        raise CommandError(
            f"{task.name}: this version cannot run {', '.join(unsupported.values())}"
        )
    args = {
        k: json.dumps(v) if isinstance(v, dict) else v for k, v in values.items() if v is not None
    }
    return {"script": script, "args": args}


def _plan(original: Plan, tasks: dict[str, Any], destination: Destination) -> Plan:
    recipe = original.recipe
    at, findings = recipe.resolved.at, list[Finding]()
    root = Node.of({"job_name": recipe.name, "pipeline": tasks}, at)
    small = resolve(
        recipe.file, Layers(root, recipe.layers.bases), Node({}, at), os.environ, findings
    )
    if findings:
        raise CommandError(f"the recipe cannot be rehearsed: {findings[0].message}")
    return Plan.of(small, destination)


def _twin_arguments(plan: Plan, folder: str) -> dict[str, object]:
    """The twin is that of the model which training uses, if tasks name several variants."""
    steps = [task for task in plan.active if task.name in plan.targets]
    if not steps:
        raise CommandError(
            "the recipe has no task that runs a model, so there is nothing to rehearse"
        )
    target = plan.targets[
        next((task for task in steps if task.step_name == "train"), steps[0]).name
    ]
    readers = (
        (task, path)
        for task in steps
        for option, path in task.paths(Reads)
        if "prompts" in (option.mark(Reads) or Reads(())).kinds
    )
    reader, data = next(readers, (steps[0], None))
    block = plan.recipe.top.model
    return {
        "model": plan.host_path(target.name),
        "model_type": target.facts.type or (block and block.type),
        "trust_remote_code": any(
            t.value("trust_remote_code") or t.value("model.trust_remote_code") for t in steps
        ),
        "data": data and plan.host_path(data),
        "data_split": reader.value("data_split"),
        "spare_data": CODE_ROOT / "examples/prompts",
        "media": ",".join(block.media) if block and block.media else None,
        "media_root": (root := reader.value("media_root")) and plan.host_path(root),
        **{name: reader.value(name) for name in ("fetch_media", "max_media_mb")},
        "save": folder,
    }


def plan_rehearsal(original: Plan, destination: Destination) -> tuple[Plan, list[Job]]:
    """The small plan, and its jobs behind one that builds the twin."""
    twin, relocation = f"{destination.folder}/{paths.TWIN}", Relocation(original)
    tasks = {task.name: _small_task(task, relocation, twin) for task in original.tasks}
    plan = _plan(original, tasks, destination)
    arguments = {k: v for k, v in _twin_arguments(original, twin).items() if v is not None}
    building = _plan(
        original, {"task_0": {"script": "common/hf/twin.sh", "args": arguments}}, destination
    )
    first = replace(building.chain()[0], name=paths.TWIN)
    # Nothing is worth running after a failure, so every edge waits for success.
    jobs = [
        replace(job, after=dict.fromkeys((paths.TWIN, *job.after), "afterok"))
        for job in plan.chain()
    ]
    return plan, [first, *jobs]
