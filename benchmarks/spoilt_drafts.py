"""Spoil copies of a trained draft, each in one way, and see whether the doctor names the cause.

    python -m benchmarks.spoilt_drafts MODEL DRAFT [NAME ...]

DRAFT is an export with a reduced vocabulary, of EAGLE3 or DSpark. The copies have no manifest, as
anyone else's draft has none, so that no checksum gives a change away.
"""

import json
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from common.doctor.examination import examine
from common.doctor.options import DoctorOptions
from common.drafts.eagle3.options import LAYERS
from common.drafts.layouts import algorithm_in, read_config

PROMPTS = Path(__file__).parents[1] / "examples/prompts/bench.jsonl"


@dataclass
class Copy:
    config: dict[str, Any]
    tensors: dict[str, Tensor]

    def set(self, **keys: object) -> None:
        self.config |= keys

    def flip(self, key: str) -> None:
        self.config[key] = not self.config.get(key)

    def change(self, name: str, change: Callable[[Tensor], Tensor]) -> None:
        self.tensors[name] = change(self.tensors[name]).contiguous()

    def shift_layers(self, by: int) -> None:
        nested = (self.config.get(name, {}) for name in ("eagle_config", "dflash_config"))
        for keys in (self.config, *nested):
            for key in {LAYERS, "target_layer_ids"} & keys.keys():
                keys[key] = [layer + by for layer in keys[key]]

    def reverse_layers(self) -> None:
        """As if its trainer had joined them from the last to the first."""
        weight = self.tensors["fc.weight"]
        self.tensors["fc.weight"] = torch.cat(weight.split(len(weight), dim=1)[::-1], dim=1)
        norms = sorted(name for name in self.tensors if name.startswith("fc_norm."))
        self.tensors |= dict(zip(norms, [self.tensors[name] for name in norms[::-1]], strict=True))

    def add_window(self, window: int) -> None:
        types = ["sliding_attention"] * self.config["num_hidden_layers"]
        self.set(sliding_window=window, layer_types=types, is_causal=False)

    def add_embedding(self) -> None:
        shape = (self.config["vocab_size"], self.config["hidden_size"])
        self.tensors["embed_tokens.weight"] = torch.randn(shape) / 10

    def write(self, folder: Path) -> Path:
        folder.mkdir(parents=True)
        (folder / "config.json").write_text(json.dumps(self.config))
        save_file(self.tensors, folder / "model.safetensors")
        return folder


@dataclass(frozen=True)
class Spoiling:
    cause: str
    """What the doctor must name."""
    spoil: Callable[[Copy], object]
    only_for: str | None = None


def _as_ids(offsets: Tensor) -> Tensor:
    return offsets + torch.arange(len(offsets))


def _shuffled(rows: Tensor) -> Tensor:
    return rows[torch.randperm(len(rows))]


def _with_nan(weight: Tensor) -> Tensor:
    return weight.index_fill(0, torch.tensor([3]), torch.nan)


_OTHER_ROPE = {"rope_type": "default", "rope_theta": 10.0}
SPOILINGS = {
    "layers-one-later": Spoiling("layers", lambda copy: copy.shift_layers(1)),
    "layers-one-earlier": Spoiling("layers", lambda copy: copy.shift_layers(-1)),
    "layers-reversed": Spoiling("layers", Copy.reverse_layers),
    "rope-base": Spoiling("rope", lambda copy: copy.set(rope_parameters=_OTHER_ROPE)),
    "window-added": Spoiling("window", lambda copy: copy.add_window(16)),
    "other-embedding": Spoiling("embedding", Copy.add_embedding),
    "head-shuffled": Spoiling("head", lambda copy: copy.change("lm_head.weight", _shuffled)),
    "residual-norm": Spoiling("norms", lambda copy: copy.flip("norm_before_residual"), "eagle3"),
    "fc-norm": Spoiling("norms", lambda copy: copy.flip("fc_norm"), "eagle3"),
    "anchor": Spoiling("anchor", lambda copy: copy.flip("sample_from_anchor"), "dspark"),
    "d2t-as-ids": Spoiling("d2t", lambda copy: copy.change("d2t", _as_ids)),
    "d2t-zeroed": Spoiling("d2t", lambda copy: copy.change("d2t", torch.zeros_like)),
    "d2t-missing": Spoiling("d2t", lambda copy: copy.tensors.pop("d2t")),
    "nan": Spoiling("weights", lambda copy: copy.change("fc.weight", _with_nan)),
    "tensor-missing": Spoiling("layout", lambda copy: copy.tensors.pop("norm.weight")),
    "other-vocabulary": Spoiling("vocabulary", lambda copy: copy.set(vocab_size=32000)),
    "short-reach": Spoiling("length", lambda copy: copy.set(max_position_embeddings=128)),
}


def copy_of(draft: Path) -> Copy:
    tensors = load_file(draft / "model.safetensors")
    return Copy(read_config(draft), {name: tensor.clone() for name, tensor in tensors.items()})


def spoilings_for(algorithm: str | None) -> list[str]:
    return [name for name, each in SPOILINGS.items() if each.only_for in (None, algorithm)]


def main(model: str, draft: str, *names: str) -> int:
    missed = 0
    for name in names or ("sound", *spoilings_for(algorithm_in(read_config(Path(draft))))):
        torch.manual_seed(0)
        copy, expected = copy_of(Path(draft)), []
        if name != "sound":
            SPOILINGS[name].spoil(copy)
            expected = [SPOILINGS[name].cause]
        with tempfile.TemporaryDirectory() as folder:
            written = str(copy.write(Path(folder, name)))
            options = DoctorOptions(model=model, draft=written, data=str(PROMPTS))
            found = examine(options, lambda _: None).found
        causes = [each for each in found if not each.is_note]
        is_right = [each.cause for each in causes] == expected
        missed += not is_right
        print(f"{name}: right: {is_right}", flush=True)
        for each in found:
            print(f"    {each}", flush=True)
    return int(missed > 0)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
