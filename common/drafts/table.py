"""What each algorithm needs from the target, stated without torch."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING, cast

from .eagle3 import options as eagle3

if TYPE_CHECKING:
    from .protocol import DraftModule


@dataclass(frozen=True)
class Algorithm:
    name: str
    """As vLLM's `method` spells it."""
    option_group: str
    """Its group among the training options, and its name in the dump's `--aux-layers`."""
    default_layers: Callable[[int], tuple[int, ...]]
    """From the target's depth, the layers whose inputs it reads beside the final state."""
    target_weights: tuple[str, ...]

    def module(self) -> "DraftModule":
        return cast("DraftModule", import_module(f".{self.name}.draft", __package__))


ALGORITHMS = {
    "eagle3": Algorithm(
        "eagle3", "eagle", eagle3.default_layers, ("embedding", "final_norm", "head")
    ),
}
