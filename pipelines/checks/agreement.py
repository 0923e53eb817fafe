"""What tasks must agree on: model, adapter, algorithm, layers, lengths and remote code."""

import os
from collections.abc import Iterator

from common.drafts.table import ALGORITHMS
from common.formats.names import as_input_ids, as_output_ids
from common.options.declaration import SCRATCH
from common.states.options import stored_layers
from common.targets.families import base_name, short_name
from common.targets.published import SHAPE
from common.training.options import TrainOptions

from ..findings import Finding, Result, Unchecked
from ..plan.destination import MIRROR, is_under
from ..plan.plan import Plan
from ..plan.targets import ADAPTER, PlannedTarget
from ..plan.tasks import LENGTH, MODEL, REMOTE_CODE, PlannedTask


def _source(task: PlannedTask, plan: Plan) -> PlannedTask | None:
    """The task whose output ties this one to a model. Prompts tie it to none."""
    if task.engine and task.takes("draft"):
        return plan.producer(task, "draft")
    if task.makes("conversations"):
        return None
    if task.makes("draft") and not task.live_engine:
        return plan.producer(task, "hidden-states")
    return plan.producer(task, "conversations")


def _relation(one: PlannedTarget, other: PlannedTarget) -> str:
    """`same`, `variant` (quantised), `alike` (they may be the same) or `different`."""
    if one.name == other.name or (
        one.folder and other.folder and one.folder.samefile(other.folder)
    ):
        return "same"
    if one.read and other.read:
        if any(getattr(one.read, key) != getattr(other.read, key) for key in SHAPE):
            return "different"
        if one.read.format != other.read.format:
            return "variant"
    return _relation_by_name(one.name, other.name, same_shape=bool(one.read and other.read))


def _relation_by_name(one: str, other: str, same_shape: bool) -> str:
    ids = [name.removeprefix(f"{MIRROR}/") for name in (one, other)]
    if short_name(one) == short_name(other):
        # A folder that is named after a Hub model is its copy. Two owners may share a name.
        is_copy = os.path.isabs(ids[0]) != os.path.isabs(ids[1])
        if is_copy or ids[0].lower() == ids[1].lower():
            return "same"
        return "alike"
    if base_name(one) == base_name(other):
        return "variant"
    made_by_the_run = is_under(one, SCRATCH) or is_under(other, SCRATCH)
    if same_shape or made_by_the_run:
        return "alike"
    return "different"


def _adapter_of(task: PlannedTask, plan: Plan) -> str | None:
    """Training that names no adapter takes the one that made its input."""
    name: str | None = task.value(task.option_with(ADAPTER))
    source = _source(task, plan)
    if name is None and source and task.makes("draft"):
        return _adapter_of(source, plan)
    return name and os.path.normpath(name)


def _same_adapter(task: PlannedTask, plan: Plan) -> Iterator[Finding]:
    source = _source(task, plan)
    if source is None:
        return
    ours, theirs = _adapter_of(task, plan), _adapter_of(source, plan)
    if ours == theirs:
        return
    named = task
    if not task.gives(task.option_with(ADAPTER)):
        named = source
    # Two names may be copies of one adapter. And to measure a draft on another target is sound.
    yield Finding.of(
        not (ours and theirs) and not task.makes("benchmark"),
        "model-mismatch",
        f"the adapter of {task.name} is {ours or 'none'}, but {source.name} made its input "
        f"with {theirs or 'none'}",
        named.source_of(named.option_with(ADAPTER)),
        "give both the same, as the variable `lora` does",
    )


def same_model(task: PlannedTask, plan: Plan) -> Iterator[Finding]:
    yield from _same_adapter(task, plan)
    source = _source(task, plan)
    ours, theirs = plan.targets.get(task.name), plan.targets.get(source.name if source else "")
    if not (source and ours and theirs):
        return
    relation = _relation(ours, theirs)
    # Training rebuilds the target's logits from the states, so it needs the very same head.
    if relation != "same" and (relation != "variant" or source.makes("hidden-states")):
        yield Finding.of(
            relation == "different",
            "model-mismatch",
            f"{task.name} uses the model {ours.name}, but {source.name} made its input "
            f"with {theirs.name}",
            task.source_of(task.option_with(MODEL)),
            f"use {theirs.name} in both",
        )


def _suits(task: PlannedTask, source: PlannedTask) -> bool:
    """Whether a task's algorithm can use what another task made for its own."""
    ours, theirs = ALGORITHMS.get(task.algorithm or ""), ALGORITHMS.get(source.algorithm or "")
    if not (ours and theirs):
        return task.algorithm is None
    if source.makes("hidden-states"):
        # The block drafts all read the same layers.
        return ours.default_layers is theirs.default_layers
    return ours.method == theirs.method


def same_algorithm(task: PlannedTask, plan: Plan) -> Iterator[Finding]:
    source = _source(task, plan)
    if source and source.algorithm and not _suits(task, source):
        ends = ((task, "speculative_algorithm"), (task, "config"), (source, "aux_layers"))
        said = [end for end in ends if end[0].gives(end[1])] or [(source, "config")]
        yield Finding.error(
            "algorithm-mismatch",
            f"{task.name} uses the algorithm {task.algorithm}, but {source.name} made its input "
            f"for {source.algorithm}",
            said[0][0].source_of(said[0][1]),
            "name one algorithm in --aux-layers, --config and --speculative_algorithm",
        )


def options_suit_algorithm(task: PlannedTask, _: Plan) -> Iterator[Finding]:
    if task.step and issubclass(task.step.options, TrainOptions):
        others = task.step.options.other_groups(task.parsed.settled)
        for name in (name for name in task.parsed.sources if name.startswith(others)):
            yield Finding.warning(
                "algorithm-mismatch",
                f"{task.name} trains {task.algorithm}, on which {name} has no effect",
                task.source_of(name),
                "remove it, or extend the template of the other algorithm",
            )


def _depth(task: PlannedTask, plan: Plan) -> int | None:
    if task.name in plan.targets:
        return plan.targets[task.name].facts.layers
    return None


def layers_exist(task: PlannedTask, plan: Plan) -> Iterator[Result]:
    listed, depth = stored_layers(task.value("aux_layers") or "", None), _depth(task, plan)
    if listed and not depth:
        yield Unchecked("the ids of --aux-layers: the target's number of layers is not known")
    elif listed and depth and listed[-1] > depth:
        yield Finding.error(
            "bad-layers",
            f"--aux-layers names layer {listed[-1] - 1}, but the target has {depth} layers",
            task.source_of("aux_layers"),
            f"use ids from 0 to {depth - 1}, or `eagle`",
        )


def same_layers(task: PlannedTask, plan: Plan) -> Iterator[Finding]:
    option = ""
    if task.algorithm in ALGORITHMS:
        option = ALGORITHMS[task.algorithm].layers_option
    dump, asked = plan.producer(task, "hidden-states"), task.value(option)
    stored = None
    if dump:
        stored = stored_layers(dump.value("aux_layers") or "", _depth(dump, plan))
    if dump and asked and stored:
        outputs = as_output_ids(stored)
        if as_input_ids(asked) != stored:
            yield Finding.error(
                "bad-layers",
                f"{task.name} trains on the layers {asked}, but {dump.name} stores {outputs}",
                task.source_of(option),
                "remove it: training takes the layer ids from the dump",
            )


def same_length(task: PlannedTask, plan: Plan) -> Iterator[Finding]:
    """A default is no statement of intent, so only a limit that the earlier task gives counts."""
    source = _source(task, plan)
    if source is None or task.makes("benchmark") or not source.gives(source.option_with(LENGTH)):
        return
    option = task.option_with(LENGTH)
    ours, theirs = task.value(option), source.value(source.option_with(LENGTH))
    if ours and theirs and ours < theirs:
        message = f"{task.name} cuts samples at {ours} tokens, but {source.name} keeps {theirs}"
    elif ours and theirs and ours > theirs and task.makes("training") and task.gives(option):
        message = (
            f"{task.name} has rows of {ours} tokens, but {source.name} cuts samples at {theirs}, "
            "so the draft never sees a longer context"
        )
    else:
        return
    fix = f"set {option} to {theirs}, or {source.option_with(LENGTH)} of {source.name} to {ours}"
    yield Finding.warning("length-mismatch", message, task.source_of(option), fix)


def length_fits_engine(task: PlannedTask, plan: Plan) -> Iterator[Finding]:
    option, served = task.option_with(LENGTH), task.value("max_model_len")
    if served and task.gives(option) and (task.value(option) or 0) > served:
        message = f"{task.name} allows {task.value(option)} tokens, but its engine only {served}"
        fix = f"raise --max-model-len, or lower {option}"
        yield Finding.warning("length-mismatch", message, task.source_of("max_model_len"), fix)
    target = plan.targets.get(task.name)
    limit = None
    if target:
        limit = target.facts.max_positions
    if served and limit and served > limit:
        message = f"--max-model-len is {served}, but the target has {limit} positions"
        fix = f"lower it to {limit}, unless you stretch the target's rope"
        yield Finding.warning("length-mismatch", message, task.source_of("max_model_len"), fix)


def same_trust(task: PlannedTask, plan: Plan) -> Iterator[Finding]:
    option, target = task.option_with(REMOTE_CODE), plan.targets.get(task.name)
    if task.value(option) is not False or target is None:
        return
    trusting = [
        other.name
        for other in plan.active
        if other.value(other.option_with(REMOTE_CODE))
        and other.name in plan.targets
        and _relation(target, plan.targets[other.name]) != "different"
    ]
    needed = target.family.remote_code
    if needed:
        reason = "the target loads only with its own code"
    elif trusting:
        reason = f"{', '.join(trusting)} {'do' if trusting[1:] else 'does'}"
    elif target.facts.ships_code and needed is None:
        reason = "the checkpoint ships code, which it may need"
    else:
        return
    flag = "--trust-remote-code"
    if "." in option:
        flag = f"{option}=true"
    yield Finding.of(
        bool(needed and target.facts.type),
        "remote-code",
        f"{task.name} does not trust remote code, but {reason}",
        task.source_of(option),
        f"add {flag}, or set pipeline.environment.TRUST_REMOTE_CODE=true for all tasks",
    )
