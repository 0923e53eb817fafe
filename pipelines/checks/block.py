"""The recipe's `model` block: whether it is true of the model that the tasks use.

People add a model by copying a recipe. Where the checkpoint's config is in reach, the block is
compared with it. Elsewhere only the model's name can show that the block is another model's.
"""

import os
import re
from collections.abc import Iterator

from common.targets.facts import Facts
from common.targets.families import base_name, family_of, short_name
from common.targets.published import PUBLISHED, SHAPE, published_facts
from common.targets.weight_widths import bytes_per_weight

from ..findings import Finding
from ..plan.destination import MIRROR
from ..plan.plan import Plan
from ..plan.targets import PlannedTarget, described_name
from ..plan.tasks import PlannedTask

# Checkpoints are measured in GB or GiB, with or without their MTP layers.
_SIZE_TOLERANCE = 0.25
# A name rounds its count of parameters, and may leave out embeddings and encoders.
_LEAST_OF_NAMED_SIZE, _MOST_OF_NAMED_SIZE = 0.7, 1.7
# In `8x7b`, `a3b`, `e4b` and `17b-16e`, the number counts only some of the parameters.
_NAMED_BILLIONS = re.compile(
    r"(?<![a-z0-9.])([0-9]{1,4}(?:\.[0-9]+)?)b(?![a-z0-9]|-[0-9]+e\b|[-_]tok)"
)
_MINOR_VERSION = re.compile(r"(?<=[0-9])\.[0-9](?![0-9b])")
_NAMED_FORMAT = re.compile(r"(?<![a-z0-9])(bf16|(?:nv|mx)?fp[48]|int[48]|awq|gptq)(?![a-z0-9])")
# Words that a name has only for a model of one architecture, each with the start of its type.
_TYPES_BY_WORD = {
    "llama": "llama",
    "qwen2": "qwen2",
    "qwen3.5": "qwen3_5",
    "qwen3.6": "qwen3_5",
    "qwen3": "qwen3",
    "gemma-2-": "gemma2",
    "gemma-3": "gemma3",
    "gemma-4": "gemma4",
    "gpt-oss": "gpt_oss",
    "glm-": "glm",
    "mistral": "mistral",
    "mixtral": "mixtral",
}
# A type outside these may wrap any of them, as `llava` and `nemotron-nas` do.
_KNOWN_TYPES = (*_TYPES_BY_WORD.values(), "deepseek_v", "kimi_k", "minimax_m", "step3p")


def block_agrees(_: PlannedTask, target: PlannedTarget, plan: Plan) -> Iterator[Finding]:
    """A difference is a warning, since the checks and the jobs go by the checkpoint's own facts."""
    if target.read is None:
        return
    stated, measured, keys = target.stated.gb, target.read.gb, target.disagreements
    if not keys and stated and measured and abs(stated / measured - 1) > _SIZE_TOLERANCE:
        keys = ["gb"]
    for key in keys:
        path = ["model", key]
        said, real = getattr(target.stated, key), getattr(target.read, key)
        if key in ("format", "gb"):
            path = ["model", "weights", key]
        if key == "gb":
            real = float(f"{real:.3g}")
        yield Finding.warning(
            "model-facts-differ",
            f"{'.'.join(path)} is {said}, but the checkpoint in {target.folder} has {real}",
            plan.recipe.resolved.nearest(path).at,
            f"write {real}, or name the checkpoint that the block describes",
        )


def _has_shape_of(facts: Facts, other: Facts) -> bool:
    """Whether both state the same shape, in enough facts to tell one model from another."""
    pairs = [(getattr(facts, key), getattr(other, key)) for key in SHAPE]
    stated = [(ours, theirs) for ours, theirs in pairs if ours and theirs]
    return len(stated) >= 4 and all(ours == theirs for ours, theirs in stated)


def _is_published_as(name: str, facts: Facts) -> bool:
    published = published_facts(name)
    return published is not None and _has_shape_of(facts, published)


def _is_folder(name: str) -> bool:
    """A folder in the mirror has the name of a Hub model, and counts as that."""
    return os.path.isabs(name.removeprefix(f"{MIRROR}/"))


def _is_named_after(name: str, original: str) -> bool:
    """Whether a name holds another's, as `Qwen3-8B-support` holds `Qwen3-8B`."""
    stem = re.split(r"-(?:instruct|it|chat|base)\b", base_name(original))[0]
    words = r"[-_.]?".join(re.findall(r"[a-z0-9]+", stem))
    return re.search(rf"(?<![a-z0-9]){words}(?![a-z0-9]|\.[0-9])", short_name(name)) is not None


def _other_type(name: str, facts: Facts) -> str | None:
    if not facts.type or not facts.type.startswith(_KNOWN_TYPES):
        return None
    named = [start for word, start in _TYPES_BY_WORD.items() if word in short_name(name)]
    if "qwen3_5" in named:
        named = [start for start in named if start != "qwen3"]
    if named and not facts.type.startswith(tuple(named)):
        return f"its type is {facts.type}, and the name is that of a {named[0]} model"
    return None


def _other_size(name: str, facts: Facts) -> str | None:
    sizes = [float(size) for size in _NAMED_BILLIONS.findall(short_name(name))]
    width = bytes_per_weight(facts.format or "bf16")
    if not (sizes and width and facts.gb):
        return None
    # A quantised checkpoint may keep any share of its weights in 16 bits.
    least = min(sizes) * width * _LEAST_OF_NAMED_SIZE
    most = max(sizes) * max(width, 2) * _MOST_OF_NAMED_SIZE
    if least <= facts.gb <= most:
        return None
    return f"its weights take {facts.gb:g} GB, and the name says {sizes[0]:g}B parameters"


def _other_format(name: str, facts: Facts) -> str | None:
    named = _NAMED_FORMAT.findall(short_name(name))
    width = bytes_per_weight(facts.format or "")
    if len(named) != 1 or width is None or (named[0] == "bf16") == (width >= 2):
        return None
    return f"its weights are in {facts.format}, and the name says {named[0]}"


def _is_derived(name: str, original: str, facts: Facts) -> bool:
    """Whether a name is that of a fine-tune of `original`, or of its next minor release."""
    if _is_named_after(name, original):
        return True
    if family_of(facts.type, "").named:
        # Its type holds for that one release.
        return False
    return _MINOR_VERSION.sub("", base_name(name)) == _MINOR_VERSION.sub("", base_name(original))


def _was_measured(name: str, facts: Facts, original: Facts) -> bool:
    """Whether a block with the shape of `original` has a size of its own that suits that shape."""
    if not (facts.gb and original.gb) or facts.gb == original.gb or _other_size(name, original):
        return False
    is_close = abs(facts.gb / original.gb - 1) <= _SIZE_TOLERANCE
    return is_close or facts.format != original.format


def _copied_example(name: str, facts: Facts) -> str | None:
    """A folder may have any name, so it counts only if it has that of another published model."""
    if _is_folder(name) and not published_facts(name):
        return None
    owners = [hub_id for hub_id, other in PUBLISHED.items() if _has_shape_of(facts, other)]
    if not owners or all(_was_measured(name, facts, PUBLISHED[hub_id]) for hub_id in owners):
        return None
    if any(_is_derived(name, hub_id, facts) for hub_id in owners):
        return None
    return f"its shape is that of {owners[0]}"


def doubt_about(name: str, facts: Facts) -> str | None:
    """Why a block with these facts does not seem to be that of the model with this name."""
    return (
        _copied_example(name, facts)
        or _other_type(name, facts)
        or _other_size(name, facts)
        or _other_format(name, facts)
    )


def _written_for(plan: Plan) -> str | None:
    """The model that was named beside the block's shape, before `extends` and overrides."""
    for layer in reversed(plan.recipe.layers.written):
        block = layer.get("model")
        if block and block.entries.keys() & SHAPE[1:]:
            named = block.get("id") or layer.get("pipeline", "global_vars", "hf_model") or block
            if "<<" in named.text:
                return None
            return named.text or None
    return None


def _doubt(target: PlannedTarget, block_id: str | None, plan: Plan) -> str | None:
    """Why the block does not seem to describe a target whose config is out of reach."""
    name, facts = target.name, target.stated
    if _is_published_as(name, facts):
        return None
    if _is_folder(name):
        if block_id and not published_facts(name):
            return doubt_about(name, facts) or doubt_about(block_id, facts)
        return doubt_about(name, facts)
    original = _written_for(plan)
    if original and not _is_folder(original) and not _is_derived(name, original, facts):
        return f"it was written for {original.removeprefix(f'{MIRROR}/')}"
    return doubt_about(name, facts)


def block_is_the_targets(plan: Plan) -> Iterator[Finding]:
    """Doubt a block that names another model, or that seems to be copied from one."""
    block, targets = plan.recipe.top.model, {t.name: t for t in plan.targets.values()}
    if block is None or not targets:
        return
    target = targets[described_name(list(targets), block)]
    name = target.name.removeprefix(f"{MIRROR}/")
    if block.confirmed_for and short_name(block.confirmed_for) == short_name(name):
        return
    rewrite = f"take the block from `launch.py new {name} -o FILE`"
    fix = f"{rewrite}. If it is true already, as for a fine-tune, set model.confirmed_for={name}"
    on_hub = not any(map(_is_folder, targets))
    if block.id and on_hub and base_name(block.id) not in map(base_name, targets):
        message = f"the model block describes {block.id}, but the tasks use {name}"
        yield Finding.warning(
            "model-facts-differ", message, plan.recipe.resolved.nearest(["model", "id"]).at, fix
        )
        return
    if target.read:
        return
    doubt = _doubt(target, block.id, plan)
    if doubt:
        message = f"the model block does not seem to describe {name}: {doubt}"
        yield Finding.warning(
            "model-facts-differ", message, plan.recipe.resolved.nearest(["model"]).at, fix
        )
