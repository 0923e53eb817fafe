"""The `eagle.*` training options."""

import re
from typing import Annotated, Any, Literal

from pydantic import Field

from ...options.declaration import AlsoCalled, Content, Options, Planned

_GEOMETRY = "eagle.eagle_architecture_config"


def default_layers(depth: int) -> tuple[int, ...]:
    """vLLM's choice. In a shallow model that would repeat a layer, so spread three evenly."""
    if depth >= 7:
        return (2, depth // 2, depth - 3)
    return (1, depth // 2, depth - 1) if depth >= 4 else tuple(range(min(depth + 1, 3)))


Size = Annotated[int | None, Content(), Field(ge=1)]


class Geometry(Options):
    num_hidden_layers: Annotated[int, Planned("(?!1$).*")] = Field(
        1, ge=1, description="Decoder layers of the draft. More than one cannot run yet."
    )
    intermediate_size: Size = Field(None, description="Width of the MLP. Default: the target's.")
    num_attention_heads: Size = Field(None, description="Query heads. Default: the target's.")
    num_key_value_heads: Size = Field(None, description="KV heads. Default: the target's.")
    head_dim: Size = Field(None, description="Size of a head. Default: the target's.")
    max_position_embeddings: Size = Field(
        None, description="The length up to which vLLM drafts. Default: the target's."
    )
    rope_theta: Annotated[float | None, Content()] = Field(
        None, gt=0, description="Rope base. Default: the target's."
    )
    rope_scaling: Annotated[
        dict[str, Any] | None, Content(), AlsoCalled((f"{_GEOMETRY}.rope_parameters",))
    ] = Field(None, description="Rope scaling, as in `config.json`. Default: the target's.")
    partial_rotary_factor: Annotated[float | None, Content()] = Field(
        None, gt=0, le=1, description="Share of a head that is rotated. Default: the target's."
    )
    fc_norm: Annotated[bool, Content()] = Field(
        False, description="Norm each of the target's states before they are fused."
    )
    norm_before_fc: Annotated[bool, Content()] = Field(
        False, description="Norm the target's states together before they are fused."
    )
    norm_before_residual: Annotated[bool, Content()] = Field(
        False, description="Start the residual from the normed state. SGLang lacks this."
    )
    norm_output: Annotated[bool, Content()] = Field(
        False, description="Feed each step the last one's output after the final norm."
    )
    hidden_size: Annotated[int | None, Planned()] = Field(
        None, ge=1, description="A hidden size other than the target's."
    )
    hidden_act: Annotated[str, Planned("(?!silu$).*")] = Field(
        "silu", description="The MLP's activation. Others cannot run yet."
    )
    rms_norm_eps: Annotated[float | None, Planned()] = Field(
        None, gt=0, description="A norm epsilon other than the target's."
    )
    eagle_aux_hidden_state_layer_ids: Annotated[str | None, Content()] = Field(
        None,
        pattern=r"^\[?\s*[0-9]{1,4}([\s,]+[0-9]{1,4})*\s*\]?$",
        description="Layers, counted by their outputs, where no manifest states them: for `.pt` "
        "dumps. Default: the usual three.",
    )


class Eagle3Options(Options):
    eagle_ttt_steps: Annotated[int, Content()] = Field(
        3, ge=1, le=16, description="Steps of training-time test: tokens drafted in a row."
    )
    eagle_loss_decay_factor: Annotated[float, Content()] = Field(
        0.9, gt=0, le=1, description="Weight of each step's loss, relative to the step before."
    )
    cross_entropy_share: Annotated[float, Content()] = Field(
        0.0,
        ge=0,
        le=1,
        description="Share of the loss that is cross-entropy on the stored token. The rest is KL.",
    )
    draft_vocab_size: Annotated[int, Content(), AlsoCalled((f"{_GEOMETRY}.draft_vocab_size",))] = (
        Field(32000, ge=2, description="How many of the most frequent tokens the draft predicts.")
    )
    eagle_head_init: Annotated[Literal["target", "random"], Content()] = Field(
        "target", description="Start the head as the target's rows, or at random."
    )
    eagle_freeze_head: Annotated[bool, Content()] = Field(
        False, description="Leave the head as it starts."
    )
    eagle_use_torch_compile: bool = Field(
        False, description="Compile the draft's MLP and loss. It needs a C++ compiler."
    )
    eagle_architecture_config: Geometry = Geometry.model_construct()

    @property
    def asked_layers(self) -> list[int] | None:
        """Counted by their inputs."""
        listed = self.eagle_architecture_config.eagle_aux_hidden_state_layer_ids
        return sorted({int(n) + 1 for n in re.findall("[0-9]+", listed)}) if listed else None
