"""The engines, without importing any."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING, Any, Literal

from ..options.declaration import Content, Options
from ..options.parser import parse_or_fail
from . import serving
from .hf.options import HfOptions

if TYPE_CHECKING:
    from ..targets.target import Target
    from .protocol import Engine


@dataclass(frozen=True)
class EngineEntry:
    name: str
    module: str
    """Empty for an engine that is planned and checked, but cannot run yet."""
    options: type[Options]
    """The flags whose values are checked."""
    other_flags: frozenset[str] = frozenset()
    """More flags that it is known to have. With any listed, unknown flags pass through too."""
    layout: Literal["one", "per-node", "mpi"] = "one"
    package: str = "transformers"
    images: str = ""
    """A pattern for the repository of its makers' container images."""
    oldest: tuple[int, ...] = ()
    """The first release that we support, where one is set."""

    @property
    def is_server(self) -> bool:
        """A serving engine cuts each layer over its ranks, and may span nodes."""
        return self.layout != "one"

    def settings(self, flags: Sequence[str]) -> dict[str, Any]:
        """Those of its flags that decide a step's output."""
        return parse_or_fail(self.options, flags, {}).marked(Content)

    def start(self, target: "Target", flags: Sequence[str]) -> "Engine":
        module = import_module(self.module, __package__)
        engine: Engine = module.start(target, parse_or_fail(self.options, flags, {}))
        return engine


ENGINES = {
    "hf": EngineEntry("transformers", ".hf.engine", HfOptions),
    "vllm": EngineEntry(
        "vLLM",
        module="",
        options=serving.VllmOptions,
        other_flags=serving.VLLM_FLAGS,
        layout="per-node",
        package="vllm",
        images=r"vllm/vllm-openai[\w-]*",
        oldest=(0, 32),
    ),
    "sglang": EngineEntry(
        "SGLang",
        module="",
        options=serving.SglangOptions,
        other_flags=serving.SGLANG_FLAGS,
        layout="per-node",
        package="sglang",
        images="lmsysorg/sglang",
    ),
    "trtllm": EngineEntry(
        "TensorRT-LLM",
        module="",
        options=serving.ServingOptions,
        other_flags=serving.TRTLLM_FLAGS,
        layout="mpi",
        package="tensorrt_llm",
        images="nvidia/tensorrt-llm/release",
    ),
}
