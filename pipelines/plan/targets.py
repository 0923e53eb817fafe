"""What is known of a task's target: from its checkpoint, else from the recipe's `model` block."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from common.errors import StepError
from common.options.declaration import Reads
from common.targets.facts import Facts, read_facts
from common.targets.families import Family, base_name, family_of, short_name
from common.targets.published import SHAPE, published_facts
from common.targets.recurrent import RecurrentState

from ..recipe.schema import ModelFacts

ADAPTER = Reads(("adapter",))
"""The mark of the option that names a target's LoRA adapter."""


@dataclass(frozen=True)
class PlannedTarget:
    name: str
    stated: Facts
    """What the `model` block says, if it describes this target."""
    folder: Path | None = None
    """The checkpoint, if its config is in reach."""
    read: Facts | None = None
    fault: StepError | None = None
    """Why the config in `folder` could not be read."""

    @classmethod
    def of(cls, name: str, stated: Facts, folder: Path | None, complete: bool) -> "PlannedTarget":
        if folder is None:
            return cls(name, stated)
        try:
            return cls(name, stated, folder, read_facts(folder, complete))
        except StepError as fault:
            return cls(name, stated, folder, fault=fault)

    @property
    def disagreements(self) -> list[str]:
        """The facts on which the block and the checkpoint differ."""
        pairs = {
            key: (getattr(self.stated, key), getattr(self.read, key, None))
            for key in (*SHAPE, "format")
        }
        return [key for key, pair in pairs.items() if None not in pair and pair[0] != pair[1]]

    @cached_property
    def facts(self) -> Facts:
        if self.read is None:
            return self.stated
        if self.disagreements:
            return self.read
        stated = self.stated
        return replace(
            self.read, gb=self.read.gb or stated.gb, format=self.read.format or stated.format
        )

    @cached_property
    def family(self) -> Family:
        return family_of(self.facts.type, self.name)


def _stated_shape(block: ModelFacts) -> dict[str, Any]:
    shape = {key: getattr(block, key) for key in SHAPE}
    if block.recurrent:
        shape["recurrent"] = RecurrentState(**block.recurrent.model_dump())
    elif block.layers and block.attention_heads and family_of(block.type, "").has_gated_delta_nets:
        shape["recurrent"] = RecurrentState.of_qwen3_5(block.layers, block.attention_heads)
    return shape


def described_name(names: list[str], block: ModelFacts) -> str:
    """The model that the block describes: the one that its id names, or else the chain's first."""
    for name in names:
        if block.id and short_name(name) == short_name(block.id):
            return name
    return names[0]


def _stated(name: str, names: list[str], block: ModelFacts | None) -> Facts:
    """What the block says of one model. A quantised variant has its shape, but other weights."""
    if block is None:
        return Facts()
    described = described_name(names, block)
    if base_name(name) != base_name(described):
        return Facts()
    if block.id and base_name(block.id) == base_name(name):
        described = block.id
    shape = _stated_shape(block)
    if short_name(name) != short_name(described):
        published = published_facts(name) or Facts()
        return Facts(**shape, format=published.format, gb=published.gb)
    if block.weights is None:
        return Facts(**shape)
    if "format" not in block.weights.model_fields_set:
        return Facts(**shape, gb=block.weights.gb)
    return Facts(**shape, format=block.weights.format.lower(), gb=block.weights.gb)


def describe_targets(
    by_task: dict[str, str],
    block: ModelFacts | None,
    locate: Callable[[str], tuple[Path | None, bool]],
) -> dict[str, PlannedTarget]:
    """From each task's model to what is known of it.

    `locate` gives a model's folder, if that is in reach, and whether it holds all the files.
    """
    names = list(dict.fromkeys(by_task.values()))
    known = {
        name: PlannedTarget.of(name, _stated(name, names, block), *locate(name)) for name in names
    }
    return {task: known[name] for task, name in by_task.items()}
