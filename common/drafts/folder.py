"""The one answer to "what is this draft?", for an export of ours or for anyone's folder."""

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
from .layouts import algorithm_in, block_length, read_config
from .options import Algorithm
from .protocol import Draft, module_of
from .table import ALGORITHMS, AUTO


def _check_weights(folder: Path, export: Export) -> None:
    """Only the weights that are loaded: people edit a config, and copy a draft in part."""
    for name, checksum in export.checksums.items():
        if name.endswith(".safetensors") and "/" not in name:
            fault = fault_of(folder / name, checksum)
            if fault:
                raise DamagedError(folder / name, fault)


def _algorithm(name: str, stated: str | None, method: str) -> Algorithm | None:
    """A draft's algorithm, from the one that its config states and the one that was asked for."""
    own, asked = ALGORITHMS.get(stated or ""), ALGORITHMS.get(method)
    if method == AUTO and own is None:
        said = "its config.json does not tell its algorithm"
        if stated:
            said = f"its algorithm is {stated}"
        known = ", ".join(ALGORITHMS)
        raise StepError("unsupported-draft", f"{name} is no draft of {known}: {said}")
    if own and asked and own.method != asked.method:
        raise StepError(
            "unsupported-draft",
            f"{name} is a draft of {own.name}, and not of {method}: set --speculative-algorithm "
            f"to {own.name.upper()} or AUTO",
        )
    if own and (asked or method == AUTO):
        return own
    return asked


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
    def open(cls, name: str, method: str, verify: bool = True) -> "DraftFolder":
        """Open the draft `name`, a folder or a Hub id. `method` is its algorithm, or `AUTO`.

        With `verify`, an export's weights must match their checksums.
        """
        if is_hub_name(name):
            path = Target(name).folder()
        else:
            path = Path(os.path.abspath(name))
        if not (path / "config.json").is_file():
            raise StepError("missing-input", f"{name} holds no draft: it has no config.json")
        export = None
        if has_manifest(path):
            export = Export.of(read_manifest(path, "draft"))
        if export and verify:
            _check_weights(path, export)
        return cls(path, _algorithm(name, algorithm_in(read_config(path)), method), export)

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
        return read_config(self.path)

    @property
    def block_length(self) -> int | None:
        """The tokens that it was trained to draft in one block, if it works in blocks."""
        if self.algorithm and self.algorithm.drafts_blocks:
            return block_length(self.config)
        return None

    def held_out(self) -> list[HeldOut]:
        """Training's held-out answers. An export that was moved away from it has none."""
        name = self.export and self.export.held_out_file
        if name and (self.path / name).exists():
            return read_held_out(self.path / name)
        return []

    def load(self, target: Target) -> Draft:
        assert self.algorithm
        weights = TargetWeights.load(target, self.algorithm.target_weights)
        return module_of(self.algorithm).load(self.path, weights)

    def proposer(self, target: Target, device: str, dtype: str) -> Callable[[], Proposer]:
        """Load it for the transformers engine. Each call of the result starts a new batch."""
        draft = self.load(target)
        # Parameters only: rope frequencies must stay in full precision.
        for parameter in draft.parameters():
            parameter.data = parameter.data.to(getattr(torch, dtype))
        draft.to(device)
        if (device, dtype) == ("cpu", "float32"):
            return draft.packed_for_cpu()
        return draft.proposer
