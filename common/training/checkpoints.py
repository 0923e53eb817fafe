"""Checkpoints: whole tensors under their names, so that any number of GPUs can load them."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.distributed.checkpoint import state_dict as distributed

from ..errors import DamagedError, StepError
from ..formats.atomic import discard, publishing, remove_leftovers
from ..formats.checksums import checksums_in, fault_of, sealed, unsealed
from ..formats.names import CHECKPOINT_STATE, CHECKPOINT_TENSORS, CHECKPOINTS
from ..formats.tensors import save_tensors
from ..notices import warn

VERSION = 1
_WEIGHTS, _MOMENTS = CHECKPOINT_TENSORS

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


def _read(path: Path) -> dict[str, Tensor]:
    """Copies, since tensors that stayed mapped would change with their file."""
    return {name: tensor.clone() for name, tensor in load_file(path).items()}


class Checkpoints:
    """The folder of a training's checkpoints, which keeps the newest few and the best.

    Every rank calls `save` and `restore`. Only the one that `writes` changes the folder.
    """

    def __init__(self, folder: Path, keep: int, writes: bool) -> None:
        self._folder, self._keep, self._writes = folder / CHECKPOINTS, keep, writes

    def _path(self, step: int) -> Path:
        return self._folder / f"step-{step:08d}"

    def _steps(self) -> list[int]:
        paths = self._folder.glob("step-" + "[0-9]" * 8)
        return sorted(int(path.name.removeprefix("step-")) for path in paths)

    def _state(self, step: int) -> dict[str, Any]:
        path = self._path(step) / CHECKPOINT_STATE
        try:
            stored = json.loads(path.read_bytes())
            version = unsealed(stored)["version"]
        except FileNotFoundError:
            raise DamagedError(path, "is missing") from None
        except (ValueError, KeyError, TypeError) as error:
            raise DamagedError(path, f"is damaged: {error}") from None
        if version != VERSION:
            raise StepError(
                "unknown-format",
                f"{path.parent} has format version {version}, and this draftline reads {VERSION}",
            )
        return unsealed(stored)

    def _checked(self, step: int, name: str) -> Path:
        path = self._path(step) / name
        fault = fault_of(path, self._state(step).get("checksums", {}).get(name))
        if fault:
            raise DamagedError(path, fault)
        return path

    def _newest_sound_step(self) -> int | None:
        """The newest checkpoint that is whole, and whose best one can still be exported."""
        passed_over = None
        for step in reversed(self._steps()):
            try:
                for name in CHECKPOINT_TENSORS:
                    self._checked(step, name)
                best = self._state(step)["best_step"]
                if best not in (0, step):
                    self._checked(best, _WEIGHTS)
            except DamagedError as error:
                passed_over = passed_over or error
                continue
            if passed_over:
                warn(f"{passed_over}, so training goes on from step {step}")
            return step
        if passed_over:
            warn(f"{passed_over}, and no earlier checkpoint is whole, so training starts anew")
        return None

    def weights(self, step: int) -> dict[str, Tensor]:
        return _read(self._checked(step, _WEIGHTS))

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
        # These are the ones that `restore` passed over.
        for step in self._steps():
            if step >= position.step:
                discard(self._path(step))
        with publishing(self._path(position.step)) as folder:
            folder.mkdir()
            save_tensors(weights, folder / _WEIGHTS)
            save_tensors(flat, folder / _MOMENTS)
            state = {_STORED_NAMES.get(k, k): value for k, value in asdict(position).items()}
            state = {"version": VERSION, "checksums": checksums_in(folder)} | state
            (folder / CHECKPOINT_STATE).write_text(json.dumps(sealed(state)))
        for step in self._steps()[: -self._keep]:
            if step != position.best_step:
                discard(self._path(step))

    def restore(self, model: nn.Module, optimizers: Optimizers) -> Position:
        """Load the newest sound checkpoint into the model and the optimizers, if there is one."""
        if self._writes:
            for leftover in self._folder.glob(".step-*.tmp"):
                remove_leftovers(self._folder / leftover.name.split(".")[1])
        step = self._newest_sound_step()
        if step is None:
            return Position()
        folder, stored = self._path(step), self._state(step)
        del stored["version"]
        stored.pop("checksums", None)
        moments: Any = distributed.get_optimizer_state_dict(model, optimizers)
        moments["state"] = {}
        for key, tensor in _read(folder / _MOMENTS).items():
            name, kind = key.split("/")
            moments["state"].setdefault(name, {})[kind] = tensor
        weights: Any = _read(folder / _WEIGHTS)
        distributed.set_state_dict(
            model,
            optimizers,
            model_state_dict=weights,
            optim_state_dict=moments,
            options=_whole(False),
        )
        fields = {stored_name: name for name, stored_name in _STORED_NAMES.items()}
        return Position(**{fields.get(key, key): value for key, value in stored.items()})
