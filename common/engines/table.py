"""The engines, without importing any."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING

from ..options.declaration import Options
from ..options.parser import parse_or_fail
from .hf.options import HfOptions

if TYPE_CHECKING:
    from ..targets.target import Target
    from .protocol import Engine


@dataclass(frozen=True)
class EngineEntry:
    name: str
    module: str
    options: type[Options]

    def start(self, target: "Target", flags: Sequence[str]) -> "Engine":
        module = import_module(self.module, __package__)
        engine: Engine = module.start(target, parse_or_fail(self.options, flags, {}))
        return engine


ENGINES = {"hf": EngineEntry("transformers", ".hf.engine", HfOptions)}
