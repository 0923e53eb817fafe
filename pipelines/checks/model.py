"""The target itself: its checkpoint, and what its family needs of a task."""

import os
from collections.abc import Iterator

from common.drafts.table import ALGORITHMS
from common.engines.table import ENGINES
from common.targets.families import base_name

from ..findings import Finding, Place, Result, Unchecked
from ..plan.destination import MIRROR, is_under
from ..plan.plan import Plan
from ..plan.targets import PlannedTarget
from ..plan.tasks import MODEL, PlannedTask

# Checkpoints are measured in GB or GiB, with or without their MTP layers.
_SIZE_TOLERANCE = 0.25


def _named_at(task: PlannedTask) -> Place:
    return task.source_of(task.option_with(MODEL))


def checkpoint_is_readable(
    task: PlannedTask, target: PlannedTarget, plan: Plan
) -> Iterator[Result]:
    path = plan.host_path(target.name)
    here = plan.destination.ssh is None and all(other.step for other in plan.before(task))
    if target.fault and target.fault.code == "bad-checkpoint":
        yield Finding.error("bad-checkpoint", str(target.fault), _named_at(task), "fetch it again")
    elif target.fault:
        yield Unchecked(f"the shape of {target.name}: {target.fault}")
    elif here and target.folder is None and os.path.isabs(path) and os.path.exists(path):
        fix = "name the folder that holds the checkpoint"
        yield Finding.error("bad-checkpoint", f"{path} holds no config.json", _named_at(task), fix)
    elif target.folder is None and target.stated.layers:
        yield Unchecked(f"the model block against {target.name}: its config.json is out of reach")
    elif target.folder is None:
        yield Unchecked(
            f"the heads, family and size of {target.name}: its config.json is out of reach, "
            "and no model block describes it"
        )


def block_agrees(_: PlannedTask, target: PlannedTarget, plan: Plan) -> Iterator[Finding]:
    """Checks go on with the checkpoint's facts, so the run itself is not wrong."""
    stated, measured = target.stated.gb, target.read.gb if target.read else None
    keys = target.disagreements
    if not keys and stated and measured and abs(stated / measured - 1) > _SIZE_TOLERANCE:
        keys = ["gb"]
    for key in keys:
        path = ["model", "weights", key] if key in ("format", "gb") else ["model", key]
        said, real = getattr(target.stated, key), getattr(target.read, key)
        real = float(f"{real:.3g}") if key == "gb" else real
        yield Finding.warning(
            "model-facts-differ",
            f"{'.'.join(path)} is {said}, but the checkpoint in {target.folder} has {real}",
            plan.recipe.resolved.nearest(path).at,
            f"write {real}, or name the checkpoint that the block describes",
        )


def block_names_a_target(plan: Plan) -> Iterator[Finding]:
    """Only Hub ids can be compared: a user's folder may have any name."""
    block, names = plan.recipe.top.model, [target.name for target in plan.targets.values()]
    on_hub = all(is_under(name, MIRROR) or not os.path.isabs(name) for name in names)
    if block and block.id and names and on_hub and base_name(block.id) not in map(base_name, names):
        message = f"the model block describes {block.id}, but the tasks use {names[0]}"
        at = plan.recipe.resolved.nearest(["model", "id"]).at
        yield Finding.warning("model-facts-differ", message, at, "describe that model in the block")


def chats_can_be_rendered(task: PlannedTask, target: PlannedTarget, plan: Plan) -> Iterator[Result]:
    """A dump of our own query reads token ids, and renders nothing."""
    engine, known = plan.engine(task), target.facts.has_chat_template
    encoder = task.value("tokenizer_mode") not in (None, "auto")
    if (
        not engine
        or known
        or task.gives("chat_template")
        or encoder
        or plan.producer(task, "conversations")
    ):
        return
    mode = target.family.tokenizer_mode
    if known is None and not mode:
        yield Unchecked(f"whether {target.name} has a chat template")
        return
    fix = "give a Jinja file with --chat-template FILE, or the template's variable chat_template"
    built_in = bool(mode and engine == "vllm")
    if built_in:
        fix = f"set pipeline.engine_args.tokenizer-mode={mode}"
    # A serving engine may pick its own encoder for such a family without being told.
    certain = bool(target.facts.type) and not built_in and not (mode and engine != "hf")
    message = f"{task.name} must render chats, but {target.name} has no chat template"
    yield Finding.of(certain, "no-chat-template", message, _named_at(task), fix)


def engine_gives_states(task: PlannedTask, target: PlannedTarget, plan: Plan) -> Iterator[Result]:
    engine = plan.engine(task) or task.live_engine
    dumps = task.makes("hidden-states") or task.live_engine
    reads_layers = task.algorithm in ALGORITHMS and ALGORITHMS[task.algorithm].reads_aux_states
    if engine in (None, "hf") or not (dumps or reads_layers):
        return
    supported = target.family.eagle3_in_vllm if engine == "vllm" else None
    if supported is None:
        yield Unchecked(f"whether {ENGINES[str(engine)].name} has EAGLE3 support for {target.name}")
    elif not supported:
        yield Finding.of(
            bool(target.facts.type),
            "target-not-supported",
            f"vLLM has no EAGLE3 support for {target.facts.type or target.name}, so {task.name} "
            f"cannot {'dump its states' if dumps else 'draft for it'}",
            task.source_of("data.engine" if task.live_engine else "engine"),
            "use transformers: common/eagle3/dump_offline_data_hf.sh and --engine HF, "
            "or the template's variables dump_engine, train_engine and bench_engine",
        )
