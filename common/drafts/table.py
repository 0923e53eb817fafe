"""What each algorithm needs from the target, stated without torch."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING, cast

from .dflash import options as dflash
from .eagle3 import options as eagle3
from .mtp import options as mtp
from .options import DraftOptions

if TYPE_CHECKING:
    from .protocol import DraftModule

_USUAL = ("embedding", "final_norm", "head")


@dataclass(frozen=True)
class Algorithm:
    name: str
    """As vLLM's `method` spells it."""
    script: str
    """The one that trains it."""
    option_group: str
    """Its group among the training options, and its name in the dump's `--aux-layers`."""
    options: type[DraftOptions]
    default_layers: Callable[[int], tuple[int, ...]] | None
    """From the target's depth, the layers whose inputs it reads beside the final state. None if
    it reads those that make the keys and values for the target's assistant."""
    target_weights: tuple[str, ...] = _USUAL

    @property
    def layers_option(self) -> str:
        return f"{self.option_group}.{self.options.layers_option}"

    def layers(self, depth: int, kv_layers: tuple[int, ...]) -> list[int]:
        return list(self.default_layers(depth) if self.default_layers else kv_layers)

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
    Algorithm("mtp", "common/mtp/train_mtp.sh", "mtp", mtp.MtpOptions, None, (*_USUAL, "mtp")),
)
ALGORITHMS = {algorithm.name: algorithm for algorithm in _ALL}
