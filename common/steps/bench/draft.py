"""The draft under test: an export of ours, anyone's folder, or a repository on the Hub."""

import hashlib
import json
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

from ...data.held_out import HeldOut, read_held_out
from ...data.manifest import Manifest, has_manifest, read_manifest
from ...data.sources import is_hub_name
from ...drafts.table import ALGORITHMS
from ...engines.protocol import Decoder
from ...errors import StepError
from ...speculation import Proposer
from ...targets.shards import INDEX, SINGLE_FILE, Shards
from ...targets.target import Target
from ...targets.weights import TargetWeights

_ENDS_BYTES = 2**20


@dataclass(frozen=True)
class DraftFolder:
    path: Path
    manifest: Manifest | None
    """None for a draft that was trained elsewhere."""
    is_target: bool = False
    """The draft is the head in the target's own checkpoint."""

    @classmethod
    def open(cls, name: str) -> "DraftFolder":
        path = Target(name).folder() if is_hub_name(name) else Path(os.path.abspath(name))
        if not (path / "config.json").is_file():
            raise StepError("missing-input", f"{name} holds no draft: it has no config.json")
        return cls(path, read_manifest(path, "draft") if has_manifest(path) else None)

    @classmethod
    def own_head(cls, target: Target) -> "DraftFolder":
        return cls(target.folder(), None, is_target=True)

    @property
    def is_whole_model(self) -> bool:
        """A checkpoint with an MTP head, which a server loads in the target's place."""
        has_shards = any((self.path / name).exists() for name in (INDEX, SINGLE_FILE))
        return has_shards and Shards(Target(str(self.path))).has_head

    @property
    def digest(self) -> str:
        """A foreign draft may be saved over, so the ends of its files stand for it."""
        if self.manifest:
            return self.manifest.digest
        digest = hashlib.sha256()
        for file in sorted(self.path.iterdir()):
            if file.suffix in (".json", ".safetensors", ".bin", ".pt"):
                with file.open("rb") as stream:
                    digest.update(stream.read(_ENDS_BYTES))
                    stream.seek(max(file.stat().st_size - _ENDS_BYTES, 0))
                    digest.update(stream.read())
        return digest.hexdigest()[:16]

    @property
    def block_size(self) -> int | None:
        try:
            config = json.loads((self.path / "config.json").read_bytes())
            nested = (value for value in (config, *config.values()) if isinstance(value, dict))
            return next(
                (int(each["block_size"]) for each in nested if each.get("block_size")), None
            )
        except (ValueError, TypeError, AttributeError) as error:
            raise StepError(
                "missing-input", f"cannot read {self.path}/config.json: {error}"
            ) from None

    def held_out(self) -> list[HeldOut]:
        """None are left once an export is moved away from its training folder."""
        name = self.manifest and self.manifest.facts.get("held_out_file")
        return read_held_out(self.path / name) if name and (self.path / name).exists() else []

    def proposer(self, algorithm: str, target: Target, engine: Decoder) -> Callable[[], Proposer]:
        entry = ALGORITHMS[algorithm]
        draft = entry.module().load(self.path, TargetWeights.load(target, entry.target_weights))
        # Parameters only: rope frequencies must stay in full precision.
        for parameter in draft.parameters():
            parameter.data = parameter.data.to(getattr(torch, engine.dtype))
        draft.to(engine.device)
        if (engine.device, engine.dtype) == ("cpu", "float32"):
            return draft.packed_for_cpu()
        return draft.proposer
