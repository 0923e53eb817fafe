"""What each algorithm needs from the target, stated without torch."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING, cast

from .dflash import options as dflash
from .eagle3 import options as eagle3
from .options import DraftOptions

if TYPE_CHECKING:
    from .protocol import DraftModule


@dataclass(frozen=True)
class Algorithm:
    name: str
    """As vLLM's `method` spells it."""
    script: str
    """The one that trains it."""
    option_group: str
    """Its group among the training options, and its name in the dump's `--aux-layers`."""
    options: type[DraftOptions]
    default_layers: Callable[[int], tuple[int, ...]]
    """From the target's depth, the layers whose inputs it reads beside the final state."""
    target_weights: tuple[str, ...] = ("embedding", "final_norm", "head")

    @property
    def layers_option(self) -> str:
        return f"{self.option_group}.{self.options.layers_option}"

    def module(self) -> "DraftModule":
        return cast("DraftModule", import_module(f".{self.name}.draft", __package__))


_ALL = (
    Algorithm(
        "eagle3",
        "common/eagle3/train_eagle.sh",
        "eagle",
        eagle3.Eagle3Options,
        eagle3.default_layers,
    ),
    Algorithm(
        "dflash",
        "common/dflash/train_dflash.sh",
        "dflash",
        dflash.DflashOptions,
        dflash.default_layers,
    ),
)
ALGORITHMS = {algorithm.name: algorithm for algorithm in _ALL}
