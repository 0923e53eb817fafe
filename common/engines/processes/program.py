"""Where a serving engine's command is found."""

import shutil
import sys
from dataclasses import dataclass
from importlib.util import find_spec

from ...errors import StepError


@dataclass(frozen=True)
class Program:
    name: str
    module: str
    executable: str = ""
    """Tried first, so that an engine may live in an environment of its own."""

    @property
    def path(self) -> str | None:
        if self.executable:
            return shutil.which(self.executable)
        return None

    @property
    def is_installed(self) -> bool:
        return bool(self.path or find_spec(self.module.partition(".")[0]))

    @property
    def argv(self) -> list[str]:
        if not self.is_installed:
            raise StepError(
                "missing-package",
                f"{self.name} is not installed for {sys.executable}. Use a container that holds "
                "it, or name it in the task's reqs",
            )
        if self.path:
            return [self.path]
        return [sys.executable, "-P", "-m", self.module]


VLLM = Program("vLLM", "vllm.entrypoints.cli.main", "vllm")
SGLANG = Program("SGLang", "sglang.launch_server")
TRTLLM = Program("TensorRT-LLM", "tensorrt_llm.commands.serve", "trtllm-serve")
