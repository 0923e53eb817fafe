"""What is known of a task's target: from its checkpoint, else from the recipe's `model` block."""

from dataclasses import dataclass, replace
from pathlib import Path

from common.errors import StepError
from common.targets.facts import Facts, read_facts
from common.targets.families import Family, family_of

from .schema import ModelFacts

SHAPE = ("type", "layers", "hidden_size", "attention_heads", "kv_heads", "head_size", "vocab_size")


@dataclass(frozen=True)
class Target:
    name: str
    stated: Facts
    """What the `model` block says, if it describes this target."""
    folder: Path | None = None
    """The checkpoint, if its config is in reach."""
    read: Facts | None = None
    fault: StepError | None = None
    """Why the config in `folder` could not be read."""

    @classmethod
    def of(cls, name: str, stated: Facts, folder: Path | None, complete: bool) -> "Target":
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
