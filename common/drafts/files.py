"""Write a draft's weights in vLLM's native form, and the `speculators` form beside them."""

import json
import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..formats.tensors import save_tensors
from .config import DraftConfig

WEIGHTS = "model.safetensors"
EMBEDDING, HEAD = "embed_tokens.weight", "lm_head.weight"


def with_vocabulary_map(config: DraftConfig, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """`weights` with the maps between the draft's and the target's ids, as vLLM loads them."""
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
