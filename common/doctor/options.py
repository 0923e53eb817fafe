"""What `launch.py doctor` is asked."""

from typing import Literal

from pydantic import Field

from ..options.step import EngineStepOptions

USUAL_CONTEXT = 4096
"""The length that is tried where the user states none."""


class DoctorOptions(EngineStepOptions):
    draft: str
    data: str
    engine: Literal["vllm", "sglang"] = "vllm"
    """The engine that serves the draft. The trials themselves run on transformers."""
    prompts: int = Field(12, ge=4, le=1024)
    max_tokens: int = Field(96, ge=16, le=2**15)
    context: int | None = Field(None, ge=64)
    trained_for: str | None = None
    files_only: bool = False
