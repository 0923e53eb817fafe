"""A LoRA adapter as PEFT saves it, and whether a server can apply it to a model.

The dry run uses it, so it imports no torch.
"""

import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from ..errors import StepError
from ..formats.fingerprints import ADAPTER_CONFIG, safetensors_header
from .facts import stored_template
from .families import base_name

WEIGHTS, PICKLED_WEIGHTS = "adapter_model.safetensors", "adapter_model.bin"
TEMPLATE = "chat_template.jinja"
HEAD, EMBEDDING = "lm_head", "embed_tokens"
MERGE_IT = "merge it with PEFT's merge_and_unload, and name the merged checkpoint as hf_model"

_FACTOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_(?:embedding_)?([AB])(?:\.weight)?")
# PEFT saves these copies of the base model's tensors, and servers pass over them.
_COPIES = (f".{EMBEDDING}.base_layer.weight", f".{HEAD}.base_layer.weight")
_OTHER_TOWERS = re.compile(r"(^|[._])(vision|visual|audio|talker|mtp|projector|connector)([._]|$)")
_LAYER = re.compile(r"(?:^|\.)(?:layers|h|blocks)\.(\d+)\.(.+)")
# Keys of the config that make it more than a sum of low-rank products.
_BEYOND_LORA = (
    "use_dora",
    "modules_to_save",
    "trainable_token_indices",
    "lora_bias",
    "layer_replication",
    "alora_invocation_tokens",
    "use_bdlora",
    "use_qalora",
)
# The others, such as PiSSA, also change the base model's weights.
_PLAIN_STARTS = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "lora_ga")
_READ_THE_RESIDUAL = ("q_proj", "k_proj", "v_proj", "qkv_proj", "gate_proj", "up_proj", HEAD)
_WRITE_THE_RESIDUAL = ("o_proj", "down_proj", EMBEDDING)


def place_of(module: str) -> str | None:
    """A module's place in the text model, such as `3.mlp.up_proj`. None for another tower's.

    The names around it depend on the class, and on the release of transformers, that it had.
    """
    if _OTHER_TOWERS.search(module):
        return None
    in_layer = _LAYER.search(module)
    if in_layer:
        return f"{in_layer[1]}.{in_layer[2]}"
    return module.rpartition(".")[2]


def served_name(adapter: str) -> str:
    """The model that a client must ask for, on a server that we start or whose command we print."""
    return re.sub(r"[^\w.-]|^-", "_", Path(adapter).name) or "adapter"


def _refusal(name: str, reason: str) -> StepError:
    return StepError("wrong-input", f"the adapter {name} {reason}")


def read_config(name: str, folder: Path) -> dict[str, Any]:
    """The adapter's config, if a server can apply such an adapter. `name` is for messages."""
    try:
        config = json.loads((folder / ADAPTER_CONFIG).read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise _refusal(name, f"has no {ADAPTER_CONFIG} that can be read: {error}") from None
    if not isinstance(config, dict):
        raise _refusal(name, f"has no JSON object in its {ADAPTER_CONFIG}")
    beyond = [key for key in _BEYOND_LORA if config.get(key)]
    usual = {"peft_type": ("lora",), "bias": ("none",), "init_lora_weights": _PLAIN_STARTS}
    for key, values in usual.items():
        if key in config and str(config[key]).lower() not in values:
            beyond.append(f"{key}: {config[key]}")
    if beyond:
        raise _refusal(name, f"has {', '.join(beyond)}, which vLLM cannot serve: {MERGE_IT}")
    try:
        ranks = [config["r"], *(config.get("rank_pattern") or {}).values()]
        alphas = [config["lora_alpha"], *(config.get("alpha_pattern") or {}).values()]
        for pattern in (*(config.get("rank_pattern") or ()), *(config.get("alpha_pattern") or ())):
            re.compile(f"({pattern})")
        is_sound = all(type(r) is int and r > 0 for r in ranks) and all(map(math.isfinite, alphas))
    except (KeyError, AttributeError, TypeError, OverflowError, re.error):
        is_sound = False
    if not is_sound:
        raise _refusal(name, "has a wrong `r` or `lora_alpha`, or a wrong pattern for them")
    return config


@dataclass(frozen=True)
class Adapter:
    """It adds `scale * B @ A` to the weight of each of its modules."""

    name: str
    """As the user gave it."""
    folder: Path
    config: dict[str, Any]
    shapes: Mapping[str, Sequence[int]]
    """Of its tensors, by name. Empty where they are pickled and torch is not at hand."""

    @classmethod
    def read(cls, name: str, folder: Path) -> "Adapter":
        config = read_config(name, folder)
        if (folder / PICKLED_WEIGHTS).is_file() and not (folder / WEIGHTS).exists():
            return cls(name, folder, config, {})
        try:
            header, start = safetensors_header(folder / WEIGHTS)
            shapes = {key: list(map(int, tensor["shape"])) for key, tensor in header.items()}
            size = start + max(tensor["data_offsets"][1] for tensor in header.values())
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise _refusal(name, f"has no {WEIGHTS} that can be read: {error}") from None
        if (folder / WEIGHTS).stat().st_size < size:
            raise _refusal(name, f"has a {WEIGHTS} that is cut short")
        return cls(name, folder, config, shapes)

    @cached_property
    def modules(self) -> dict[str, tuple[str, str]]:
        """By the name of each module of the text model that it changes: the names of A and B."""
        factors: dict[str, dict[str, str]] = {}
        for tensor in self.shapes:
            factor = _FACTOR.fullmatch(tensor)
            if factor:
                factors.setdefault(factor[1], {})[factor[2]] = tensor
            elif not tensor.endswith(_COPIES):
                reason = f"holds {tensor}, which is no low-rank factor, so vLLM cannot serve it"
                raise _refusal(self.name, f"{reason}: {MERGE_IT}")
        for module, pair in factors.items():
            if [len(self.shapes[tensor]) for tensor in pair.values()] != [2, 2] and place_of(
                module
            ):
                raise _refusal(self.name, f"lacks one of the two matrices for {module}")
        return {name: (pair["A"], pair["B"]) for name, pair in factors.items() if place_of(name)}

    @property
    def rank(self) -> int:
        """The highest of any module."""
        return int(max([self.config["r"], *(self.config.get("rank_pattern") or {}).values()]))

    def scale(self, module: str) -> float:
        """alpha / rank, or with rsLoRA, alpha / sqrt(rank)."""

        def setting(usual: str, patterns: str) -> float:
            for pattern, value in (self.config.get(patterns) or {}).items():
                if re.fullmatch(rf"(.*\.)?({pattern})", module):
                    return float(value)
            return float(self.config[usual])

        rank, alpha = setting("r", "rank_pattern"), setting("lora_alpha", "alpha_pattern")
        if self.config.get("use_rslora"):
            return alpha / math.sqrt(rank)
        return alpha / rank

    @property
    def changes_experts(self) -> bool:
        return any("experts" in module.split(".") for module in self.modules)

    def _misfits(self, layers: int, hidden_size: int, vocab_size: int) -> Iterator[str]:
        for module, (a, b) in self.modules.items():
            in_layer, kind = _LAYER.search(module), module.rpartition(".")[2]
            inputs, outputs = self.shapes[a][1], self.shapes[b][0]
            if in_layer and int(in_layer[1]) >= layers:
                yield f"it changes layer {in_layer[1]}, and the model has {layers} layers"
            # Experts, and the attention of some families, work in another width.
            width = None
            if kind in _READ_THE_RESIDUAL and "experts" not in module:
                width = inputs
            if kind in _WRITE_THE_RESIDUAL and "experts" not in module:
                width = outputs
            if width not in (None, hidden_size):
                yield f"its {module} is for a hidden size of {width}, not {hidden_size}"
            tokens = {EMBEDDING: inputs, HEAD: outputs}.get(kind, vocab_size)
            if tokens != vocab_size:
                yield f"its {module} is for a vocabulary of {tokens}, not {vocab_size}"

    def require_fit(self, model: str, layers: int, hidden_size: int, vocab_size: int) -> None:
        """Fail if its tensors are for a model of another shape, or change nothing in this one."""
        if self.shapes and not self.modules:
            raise _refusal(self.name, "changes nothing in the text model")
        for misfit in self._misfits(layers, hidden_size, vocab_size):
            raise _refusal(self.name, f"does not fit {model}: {misfit}")

    def other_base(self, model: str) -> str | None:
        """The model that it was trained on, if by its name that is not `model`."""
        base = self.config.get("base_model_name_or_path")
        if base and isinstance(base, str) and base_name(base) != base_name(model):
            return base
        return None

    @property
    def chat_template(self) -> str | None:
        """The one that was saved with it. Servers do not use it."""
        return stored_template(self.folder)
