"""What is known of a task's target: from its checkpoint, else from the recipe's `model` block."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from common.errors import StepError
from common.targets.facts import Facts, read_facts
from common.targets.families import Family, base_name, family_of, short_name

from ..recipe.schema import ModelFacts

SHAPE = ("type", "layers", "hidden_size", "attention_heads", "kv_heads", "head_size", "vocab_size")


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
        try:
            return cls(name, stated, folder, read_facts(folder, complete) if folder else None)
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

    @property
    def facts(self) -> Facts:
        if self.read is None:
            return self.stated
        if self.disagreements:
            return self.read
        stated = self.stated
        return replace(
            self.read, gb=self.read.gb or stated.gb, format=self.read.format or stated.format
        )

    @property
    def family(self) -> Family:
        return family_of(self.facts.type, self.name)


def stated_facts(block: ModelFacts, with_weights: bool) -> Facts:
    """A quantised variant shares the block's shape, but not its weights."""
    facts = Facts(**{key: getattr(block, key) for key in SHAPE})
    if not (with_weights and block.weights):
        return facts
    named = "format" in block.weights.model_fields_set
    return replace(
        facts, format=block.weights.format.lower() if named else None, gb=block.weights.gb
    )


def _stated(name: str, names: list[str], block: ModelFacts | None) -> Facts:
    """The block describes the model that its id names, or else the first in the chain."""
    if block is None:
        return Facts()
    named = (other for other in names if short_name(other) == short_name(block.id or "/"))
    described = next(named, names[0])
    if base_name(name) != base_name(described):
        return Facts()
    return stated_facts(block, with_weights=short_name(name) == short_name(described))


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
