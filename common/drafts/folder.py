"""The one answer to "what is this draft?", for an export of ours or for anyone's folder."""

import json
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from ..errors import DamagedError, StepError
from ..formats.checksums import fault_of
from ..formats.export import Export
from ..formats.fingerprints import checkpoint_fingerprint
from ..formats.held_out import HeldOut, read_held_out
from ..formats.manifest import has_manifest, read_manifest
from ..prompts.sources import is_hub_name
from ..speculation import Proposer
from ..targets.shards import INDEX, SINGLE_FILE, Shards
from ..targets.target import Target
from ..targets.weights import TargetWeights
from .options import Algorithm
from .protocol import module_of
from .table import ALGORITHMS


def _check_weights(folder: Path, export: Export) -> None:
    """Only the weights that are loaded: people edit a config, and copy a draft in part."""
    for name, checksum in export.checksums.items():
        if name.endswith(".safetensors") and "/" not in name:
            fault = fault_of(folder / name, checksum)
            if fault:
                raise DamagedError(folder / name, fault)


@dataclass(frozen=True)
class DraftFolder:
    path: Path
    algorithm: Algorithm | None
    """None for a method that only a serving engine knows."""
    export: Export | None = None
    """What we recorded, if we trained it."""
    is_target: bool = False
    """The draft is the head in the target's own checkpoint."""

    @classmethod
    def open(cls, name: str, method: str) -> "DraftFolder":
        """Open the draft `name`, a folder or a Hub id. `method` names its algorithm."""
        if is_hub_name(name):
            path = Target(name).folder()
        else:
            path = Path(os.path.abspath(name))
        if not (path / "config.json").is_file():
            raise StepError("missing-input", f"{name} holds no draft: it has no config.json")
        export = None
        if has_manifest(path):
            export = Export.of(read_manifest(path, "draft"))
            _check_weights(path, export)
        return cls(path, ALGORITHMS.get(method), export)

    @classmethod
    def own_head(cls, target: Target, algorithm: Algorithm) -> "DraftFolder":
        return cls(target.folder(), algorithm, is_target=True)

    @cached_property
    def is_whole_model(self) -> bool:
        """Whether it is a checkpoint with its own head, which a server loads as the target."""
        if not (self.algorithm and self.algorithm.is_part_of_target):
            return False
        has_shards = any((self.path / name).exists() for name in (INDEX, SINGLE_FILE))
        return has_shards and Shards(Target(str(self.path))).has_head

    @property
    def digest(self) -> str:
        """The hash of its content, by which a benchmark's manifest names it."""
        if self.export:
            return self.export.manifest.digest
        if self.is_target:
            return "the target's own"
        # Anyone else's draft may be saved over.
        return checkpoint_fingerprint(self.path) or ""

    @cached_property
    def config(self) -> dict[str, Any]:
        """Its `config.json`, as it is stored."""
        file = self.path / "config.json"
        try:
            return dict(json.loads(file.read_bytes()))
        except (ValueError, TypeError) as error:
            raise StepError("missing-input", f"cannot read {file}: {error}") from None

    @property
    def block_size(self) -> int | None:
        """The tokens of a block, for a draft that was trained to draft in blocks."""
        if self.is_whole_model:
            return None
        try:
            config = self.config
            nested = (value for value in (config, *config.values()) if isinstance(value, dict))
            return next(
                (int(each["block_size"]) for each in nested if each.get("block_size")), None
            )
        except (ValueError, TypeError, AttributeError) as error:
            raise StepError(
                "missing-input", f"cannot read {self.path}/config.json: {error}"
            ) from None

    def held_out(self) -> list[HeldOut]:
        """Training's held-out answers. An export that was moved away from it has none."""
        name = self.export and self.export.held_out_file
        if name and (self.path / name).exists():
            return read_held_out(self.path / name)
        return []

    def proposer(self, target: Target, device: str, dtype: str) -> Callable[[], Proposer]:
        """Load it for the transformers engine. Each call of the result starts a new batch."""
        assert self.algorithm
        weights = TargetWeights.load(target, self.algorithm.target_weights)
        draft = module_of(self.algorithm).load(self.path, weights)
        # Parameters only: rope frequencies must stay in full precision.
        for parameter in draft.parameters():
            parameter.data = parameter.data.to(getattr(torch, dtype))
        draft.to(device)
        if (device, dtype) == ("cpu", "float32"):
            return draft.packed_for_cpu()
        return draft.proposer
