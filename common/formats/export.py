"""What the manifest of an exported draft says about it."""

from dataclasses import dataclass, field
from typing import Any, TypedDict

from .manifest import Manifest


class SourceAcceptance(TypedDict):
    """How the draft does on the held-out conversations of one source of a mix."""

    acceptance_length: float
    conversations: int


@dataclass(frozen=True)
class Export:
    """A draft that we trained: what it is, what it was trained for, and how well it did."""

    algorithm: str
    model: str
    """The target, as training named it."""
    training: str
    """The digest of training's manifest."""
    fingerprints: dict[str, str] = field(default_factory=dict)
    """Under `model`, that of the target's weights."""
    is_whole_model: bool = False
    """Whether it holds the target too, so that a server loads it in the target's place."""
    held_out: dict[str, Any] = field(default_factory=dict)
    """The figures of the checkpoint that was exported."""
    held_out_by_source: dict[str, SourceAcceptance] = field(default_factory=dict)
    held_out_file: str | None = None
    """The path from the export to training's `held_out.json`."""
    reserves_prompts: bool = False
    """Whether training left some of its prompts unread, for the benchmark."""
    checksums: dict[str, str] = field(default_factory=dict)
    """Of its other files, by their names."""

    @classmethod
    def of(cls, manifest: Manifest) -> "Export":
        settings, facts = manifest.settings, manifest.facts
        return cls(
            algorithm=settings["algorithm"],
            model=settings["model"],
            training=settings["training"],
            fingerprints=manifest.fingerprints,
            is_whole_model=facts.get("is_whole_model", False),
            held_out=facts.get("held_out", {}),
            held_out_by_source=facts.get("held_out_by_source", {}),
            held_out_file=facts.get("held_out_file"),
            reserves_prompts=facts.get("reserves_prompts", False),
            checksums=facts.get("checksums", {}),
        )

    @property
    def manifest(self) -> Manifest:
        settings = {"algorithm": self.algorithm, "model": self.model, "training": self.training}
        facts = {
            "held_out": self.held_out,
            "held_out_by_source": self.held_out_by_source,
            "held_out_file": self.held_out_file,
            "is_whole_model": self.is_whole_model,
            "reserves_prompts": self.reserves_prompts,
            "checksums": self.checksums,
        }
        return Manifest("draft", settings, facts=facts, fingerprints=self.fingerprints)
