"""Checkpoints: whole tensors under their names, so that any number of GPUs can load them."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.distributed.checkpoint import state_dict as distributed

from ..errors import StepError
from ..formats.atomic import discard, publishing, remove_leftovers
from ..formats.tensors import save_tensors

VERSION = 1

Optimizers = list[torch.optim.Optimizer]


@dataclass
class Position:
    """Where training stands. The random state follows from `step`, the data from `sequences`."""

    step: int = 0
    """The optimizer steps so far."""
    sequences: int = 0
    """The packed sequences so far, on all ranks."""
    tokens: int = 0
    """The supervised tokens so far."""
    first_plan: int = 0
    """The steps that training was to take when it began."""
    best_step: int = 0
    best_score: float = 0.0
    """The held-out acceptance length at `best_step`."""
    first_loss: float | None = None
    """The loss of the first step, before any update."""
    history: list[dict[str, Any]] = field(default_factory=list)


# The fields of a `Position` that `state.json` has under another name.
_STORED_NAMES = {"sequences": "rows"}


def _whole(on_host: bool) -> distributed.StateDictOptions:
    return distributed.StateDictOptions(full_state_dict=True, cpu_offload=on_host)


class Checkpoints:
    """The folder of a training's checkpoints, which keeps the newest few and the best.

    Every rank calls `save` and `restore`. Only the one that `writes` changes the folder.
    """

    def __init__(self, folder: Path, keep: int, writes: bool) -> None:
        self._folder, self._keep, self._writes = folder / "checkpoints", keep, writes

    def _path(self, step: int) -> Path:
        return self._folder / f"step-{step:08d}"

    def _steps(self) -> list[int]:
        paths = self._folder.glob("step-" + "[0-9]" * 8)
        return sorted(int(path.name.removeprefix("step-")) for path in paths)

    def weights(self, step: int) -> dict[str, Tensor]:
        return load_file(self._path(step) / "model.safetensors")

    def save(self, model: nn.Module, optimizers: Optimizers, position: Position) -> None:
        weights: Any
        moments: Any
        weights, moments = distributed.get_state_dict(model, optimizers, options=_whole(True))
        if not self._writes:
            return
        flat = {
            f"{name}/{kind}": tensor
            for name, state in moments["state"].items()
            for kind, tensor in state.items()
        }
        with publishing(self._path(position.step)) as folder:
            folder.mkdir()
            save_tensors(weights, folder / "model.safetensors")
            save_tensors(flat, folder / "optimizer.safetensors")
            state = {_STORED_NAMES.get(k, k): value for k, value in asdict(position).items()}
            (folder / "state.json").write_text(json.dumps({"version": VERSION} | state))
        for step in self._steps()[: -self._keep]:
            if step != position.best_step:
                discard(self._path(step))

    def restore(self, model: nn.Module, optimizers: Optimizers) -> Position:
        """Load the newest checkpoint into the model and the optimizers, if there is one."""
        if self._writes:
            for leftover in self._folder.glob(".step-*.tmp"):
                remove_leftovers(self._folder / leftover.name.split(".")[1])
        steps = self._steps()
        if not steps:
            return Position()
        folder = self._path(steps[-1])
        stored = json.loads((folder / "state.json").read_bytes())
        version = stored.pop("version")
        if version != VERSION:
            raise StepError(
                "unknown-format",
                f"{folder} has format version {version}, and this draftline reads {VERSION}",
            )
        moments: Any = distributed.get_optimizer_state_dict(model, optimizers)
        moments["state"] = {}
        for key, tensor in load_file(folder / "optimizer.safetensors").items():
            name, kind = key.split("/")
            moments["state"].setdefault(name, {})[kind] = tensor
        weights: Any = self.weights(steps[-1])
        distributed.set_state_dict(
            model,
            optimizers,
            model_state_dict=weights,
            optim_state_dict=moments,
            options=_whole(False),
        )
        fields = {stored_name: name for name, stored_name in _STORED_NAMES.items()}
        return Position(**{fields.get(key, key): value for key, value in stored.items()})
