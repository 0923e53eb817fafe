"""The `speculators` form of an export: the same weights under another `config.json`."""

import json
import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

FOLDER = "speculators"


@dataclass(frozen=True)
class Verifier:
    """The target, as that format names it."""

    name_or_path: str
    architectures: list[str]


def _share(source: Path, link: Path) -> None:
    """A hard link, because a symbolic one would dangle once its folder is copied or uploaded."""
    try:
        os.link(source, link)
    except OSError:
        shutil.copyfile(source, link)


def write_speculators_form(
    export: Path, keys: dict[str, Any], verifier: Verifier, draft_length: int
) -> None:
    """`keys` are the algorithm's own part of the config."""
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
