"""The target itself: its checkpoint, and what its family needs of a task."""

import os
from collections.abc import Iterator

from common.drafts.table import ALGORITHMS
from common.engines.table import ENGINES
from common.engines.vllm.model_class import state_fault
from common.formats.fingerprints import ADAPTER_CONFIG

from ..findings import Finding, Place, Result, Unchecked
from ..plan.plan import Plan
from ..plan.targets import PlannedTarget
from ..plan.tasks import MODEL, PlannedTask
from .adapter import adapter_is_usable
from .gpus import flag_override, flags_of, runs_on_gpus


def _named_at(task: PlannedTask) -> Place:
    return task.source_of(task.option_with(MODEL))


def checkpoint_is_readable(
    task: PlannedTask, target: PlannedTarget, plan: Plan
) -> Iterator[Result]:
    """With its adapter, if it has one."""
    yield from adapter_is_usable(task, target, plan)
    path = plan.host_path(target.name)
    here = plan.destination.ssh is None and all(other.step for other in plan.before(task))
    if target.fault and target.fault.code == "bad-checkpoint":
        yield Finding.error("bad-checkpoint", str(target.fault), _named_at(task), "fetch it again")
    elif target.fault:
        yield Unchecked(f"the shape of {target.name}: {target.fault}")
    elif here and target.folder is None and os.path.isabs(path) and os.path.exists(path):
        fix = "name the folder that holds the checkpoint"
        if os.path.exists(os.path.join(path, ADAPTER_CONFIG)):
            fix = "it is an adapter: name it as `lora`, and its base model here"
        yield Finding.error("bad-checkpoint", f"{path} holds no config.json", _named_at(task), fix)
    elif target.folder is None and target.stated.layers:
        yield Unchecked(f"the model block against {target.name}: its config.json is out of reach")
    elif target.folder is None:
        yield Unchecked(
            f"the heads, family and size of {target.name}: its config.json is out of reach, "
            "and no model block describes it"
        )


def chats_can_be_rendered(task: PlannedTask, target: PlannedTarget, plan: Plan) -> Iterator[Result]:
    """A dump of our own query reads token ids, and renders nothing."""
    engine, has_template = plan.engine(task), target.facts.has_chat_template
    if not engine or has_template or task.gives("chat_template"):
        return
    if task.value("tokenizer_mode") not in (None, "auto") or plan.producer(task, "conversations"):
        return
    mode = target.family.tokenizer_mode
    if has_template is None and not mode:
        yield Unchecked(f"whether {target.name} has a chat template")
        return
    fix = "give a Jinja file with --chat-template FILE, or the template's variable chat_template"
    if mode and engine == "vllm":
        fix = f"set pipeline.engine_args.tokenizer-mode={mode}"
    # A serving engine may pick its own encoder for such a family without being told.
    certain = bool(target.facts.type) and not (mode and engine != "hf")
    message = f"{task.name} must render chats, but {target.name} has no chat template"
    yield Finding.of(certain, "no-chat-template", message, _named_at(task), fix)


def _reads_layers(task: PlannedTask) -> bool:
    """Whether the task's algorithm needs the states of the target's inner layers."""
    return task.algorithm in ALGORITHMS and ALGORITHMS[task.algorithm].reads_aux_states


def _place_of_engine(task: PlannedTask) -> Place:
    if task.live_engine:
        return task.source_of("data.engine")
    return task.source_of("engine")


def engine_gives_states(task: PlannedTask, target: PlannedTarget, plan: Plan) -> Iterator[Result]:
    engine = plan.engine(task) or task.live_engine
    dumps = task.makes("hidden-states") or task.live_engine
    if engine in (None, "hf") or not (dumps or _reads_layers(task)):
        return
    if engine != "vllm" or target.family.eagle3_in_vllm is None:
        yield Unchecked(f"whether {ENGINES[str(engine)].name} has EAGLE3 support for {target.name}")
    elif not target.family.eagle3_in_vllm:
        action = "draft for it"
        if dumps:
            action = "dump its states"
        yield Finding.of(
            bool(target.facts.type),
            "target-not-supported",
            f"vLLM has no EAGLE3 support for {target.facts.type or target.name}, so {task.name} "
            f"cannot {action}",
            _place_of_engine(task),
            "use transformers: common/eagle3/dump_offline_data_hf.sh and --engine HF, "
            "or the template's variables dump_engine, train_engine and bench_engine",
        )


def vllm_class_gives_states(
    task: PlannedTask, target: PlannedTarget, plan: Plan
) -> Iterator[Finding]:
    """For some families, the class that vLLM picks on a GPU gives wrong hidden states."""
    overrides, engine = target.family.vllm_class_overrides, plan.engine(task) or task.live_engine
    if not overrides or engine != "vllm" or not runs_on_gpus(task, plan):
        return
    dumps = bool(task.makes("hidden-states") or task.live_engine)
    is_sharded = (task.value("tensor_parallel_size") or 1) > 1
    fault = state_fault(target.family, flags_of(task))
    if fault is None or not (dumps or (is_sharded and _reads_layers(task))):
        return
    outcome = f"{task.name} would give the draft other states than it was trained on"
    if dumps:
        outcome = f"{task.name} cannot take hidden states from vLLM"
    settings = [
        flag_override(task, f"model-class-overrides.{architecture}", generic)
        for architecture, generic in overrides.items()
    ]
    yield Finding.of(
        dumps and bool(target.facts.type),
        "target-not-supported",
        f"{outcome}: {fault.reason}",
        _place_of_engine(task),
        f"use vLLM's generic class, with {' '.join(settings)} (right by vLLM's source, but never "
        "run on a GPU: try it with --trial)",
    )
