"""The few target tensors that a draft needs, straight from the checkpoint's shards."""

import json
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from safetensors import safe_open
from torch import Tensor

from ..errors import StepError
from .config import TargetShape
from .target import Target

# Whole names, because an ending alone can also match a vision tower or a speech model.
_LAYOUTS = (
    ("thinker.model.embed_tokens", "thinker.model.norm", "thinker.lm_head"),
    ("model.language_model.embed_tokens", "model.language_model.norm", "lm_head"),
    ("language_model.model.embed_tokens", "language_model.model.norm", "language_model.lm_head"),
    ("model.text_model.embed_tokens", "model.text_model.norm", "lm_head"),
    ("model.embed_tokens", "model.norm", "lm_head"),
)
_ROLES = ("embedding", "final_norm", "head")
_SINGLE_FILE = "model.safetensors"
_PLAIN_TYPES = (torch.float32, torch.bfloat16, torch.float16)


def _shards(target: Target) -> dict[str, str]:
    """Each tensor's name, and the file that holds it."""
    if index := target.file(f"{_SINGLE_FILE}.index.json"):
        return dict(json.loads(index.read_bytes())["weight_map"])
    if single := target.file(_SINGLE_FILE):
        with safe_open(single, framework="pt") as file:
            return dict.fromkeys(file.keys(), _SINGLE_FILE)
    raise StepError("model-not-loaded", f"{target.name} has no safetensors weights")


def _names(target: Target, shards: dict[str, str]) -> dict[str, str]:
    for layout in _LAYOUTS:
        names = {role: f"{name}.weight" for role, name in zip(_ROLES, layout, strict=True)}
        if names["embedding"] in shards:
            if names["head"] not in shards and target.shape.tied_head:
                names["head"] = names["embedding"]
            return names
    known = ", ".join(layout[0] for layout in _LAYOUTS)
    raise StepError("unsupported-model", f"{target.name} has none of the embeddings {known}")


def _read(target: Target, shards: dict[str, str], name: str) -> Tensor:
    path = target.file(shards[name]) if name in shards else None
    if path is None:
        raise StepError("model-not-loaded", f"{target.name} lacks the tensor {name}")
    with safe_open(path, framework="pt") as file:
        tensor: Tensor = file.get_tensor(name)
    if tensor.dtype not in _PLAIN_TYPES:
        raise StepError(
            "unsupported-model",
            f"{name} of {target.name} is quantised ({tensor.dtype}); use the base checkpoint",
        )
    return tensor


@dataclass(frozen=True)
class TargetWeights:
    """By role: `embedding` and `head` are [vocabulary, hidden], `final_norm` is [hidden]."""

    shape: TargetShape
    tensors: dict[str, Tensor]

    @classmethod
    def load(cls, target: Target, roles: Iterable[str]) -> "TargetWeights":
        shards = _shards(target)
        names = _names(target, shards)
        wanted = {role: names[role] for role in roles}
        read = {name: _read(target, shards, name) for name in set(wanted.values())}
        return cls(target.shape, {role: read[name] for role, name in wanted.items()})


def target_logits(final: Tensor, head: Tensor, shape: TargetShape) -> Tensor:
    """final [tokens, hidden], after the final norm; head [rows, hidden] -> fp32 [tokens, rows]."""
    logits = torch.nn.functional.linear(final, head.to(final.dtype)).float()
    if shape.logit_scale != 1:
        logits = logits * shape.logit_scale
    if shape.logit_cap:
        logits = torch.tanh(logits / shape.logit_cap) * shape.logit_cap
    return logits
