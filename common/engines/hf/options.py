"""The `engine_args` of the transformers engine."""

from typing import Annotated, Literal

from pydantic import Field

from ...options.declaration import Content, Options

CAPACITY = 32
"""Requests at once, unless a step says otherwise."""


class HfOptions(Options):
    """Flags of the transformers engine."""

    dtype: Annotated[Literal["auto", "bfloat16", "float16", "float32"], Content()] = Field(
        "auto", description="Type of the weights. `auto` is bfloat16 on a GPU, float32 on a CPU."
    )
    device_map: str = Field("auto", description="How transformers spreads the model over devices.")
    attn_implementation: str | None = Field(
        None, description="Attention kernel, such as `sdpa`, `eager` or `flash_attention_2`."
    )
