"""A draft's files: its weights in vLLM's native form, and the `speculators` form beside it."""

import json
import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from ..errors import StepError
from ..formats.tensors import save_tensors
from ..targets.weights import TargetWeights
from .config import DraftConfig
from .network import RotaryDraftNetwork

WEIGHTS = "model.safetensors"

Model = TypeVar("Model", bound=RotaryDraftNetwork)


def with_vocabulary_map(config: DraftConfig, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """`weights` with the maps between the draft's and the target's ids, as vLLM loads them.

    An export has no embedding, so the engine shares the target's.
    """
    tensors = {name: weight for name, weight in weights.items() if name != "d2t"}
    # With the full vocabulary, vLLM has no parameter to load a map into.
    if config.draft_vocab_size < config.vocab_size:
        offsets = weights["d2t"]
        present = offsets.new_zeros(config.vocab_size, dtype=torch.bool)
        present[torch.arange(len(offsets), device=offsets.device) + offsets] = True
        tensors |= {"d2t": offsets, "t2d": present}
    return tensors


def write_weights(folder: Path, tensors: dict[str, Tensor]) -> None:
    save_tensors(tensors, folder / WEIGHTS)


def read_network(
    folder: Path,
    config: DraftConfig,
    target: TargetWeights,
    build: Callable[[Tensor, dict[str, Tensor]], Model],
) -> Model:
    """Load a draft's network from its folder.

    Loading is strict, because a missing tensor would stay random and show only as low acceptance.
    `build` takes the embedding and the stored tensors, whose names it may change in place.
    """
    shape = target.shape
    fits = (config.hidden_size, config.vocab_size) == (shape.hidden_size, shape.vocab_size)
    if not fits or max(config.layers) > shape.layers:
        raise StepError("wrong-input", f"the draft in {folder} is for a target of another shape")
    try:
        tensors = {k.removeprefix("model."): w for k, w in load_file(folder / WEIGHTS).items()}
        tensors.pop("t2d", None)
        model = build(tensors.pop("embed_tokens.weight", target.tensors["embedding"]), tensors)
        if config.draft_vocab_size == config.vocab_size:
            tensors.setdefault("d2t", model.d2t)
        model.load_state_dict(tensors, strict=True)
    except (OSError, SafetensorError, RuntimeError) as error:
        raise StepError("unsupported-draft", f"cannot load {folder / WEIGHTS}: {error}") from None
    return model


FOLDER = "speculators"


@dataclass(frozen=True)
class Verifier:
    """The target, as the `speculators` format names it."""

    name_or_path: str
    architectures: list[str]


def _share(source: Path, link: Path) -> None:
    """Hard-link a file. A symbolic link would dangle once its folder is copied or uploaded."""
    try:
        os.link(source, link)
    except OSError:
        shutil.copyfile(source, link)


def write_speculators_form(
    export: Path, keys: dict[str, Any], verifier: Verifier, draft_length: int
) -> None:
    """Add the folder `speculators` to an export. `keys` are the algorithm's part of its config."""
    folder = export / FOLDER
    folder.mkdir()
    for weights in export.glob("*.safetensors"):
        _share(weights, folder / weights.name)
    shared = {
        "algorithm": keys["speculators_model_type"],
        "default_proposal_method": "greedy",
        "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": draft_length}],
        "verifier": vars(verifier),
    }
    text = json.dumps(keys | {"speculators_config": shared}, indent=2)
    (folder / "config.json").write_text(text + "\n")
