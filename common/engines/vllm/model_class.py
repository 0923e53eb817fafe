"""Families whose class in vLLM hands out wrong hidden states on a GPU, and the way round.

vLLM has a class of its own for some families on a GPU, which no test on a CPU meets. The contract
tests run each on stub layers. No heavy import: the dry run uses it.
"""

import json
from dataclasses import dataclass

from ...targets.families import Family
from ..flags import Flags

_GPU_CLASSES = "vllm.models."
"""The package of the classes that vLLM picks by the platform."""


@dataclass(frozen=True)
class StateFault:
    """Two clauses for a message: what is wrong, and what to change in the recipe."""

    reason: str
    way_round: str

    def __str__(self) -> str:
        return f"{self.reason}. To fix it, {self.way_round}."


def _chooses_another_class(architecture: str, flags: Flags) -> bool:
    classes, config = flags.text("model_class_overrides"), flags.text("hf_overrides")
    if architecture in classes and _GPU_CLASSES not in classes:
        return True
    if "architectures" in config and architecture not in config:
        return True
    return flags.value("model_impl") == "transformers"


def state_fault(family: Family, flags: Flags) -> StateFault | None:
    """Why vLLM, with these flags, gives wrong states on a GPU. None if they are right.

    A dump always meets the fault. A draft that is served meets it with tensor parallelism.
    """
    overrides = family.vllm_class_overrides
    if all(_chooses_another_class(architecture, flags) for architecture in overrides):
        return None
    return StateFault(
        f"on a GPU, vLLM's {' and '.join(overrides)} gives no hidden state after its last layer, "
        "and with tensor parallelism its other states hold only one rank's share of each MLP",
        "make every task use vLLM's generic class: add "
        f"`model-class-overrides: {json.dumps(dict(overrides))}` to the recipe's engine_args",
    )
