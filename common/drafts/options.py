"""The training options that every algorithm has."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from ..options.declaration import AlsoCalled, Content, Options, Planned
from ..targets.facts import Facts

Size = Annotated[int | None, Content(), Field(ge=1)]
Positions = Literal["index", "temporal", "mrope"]
LAYER_LIST = r"^\[?\s*[0-9]{1,4}([\s,]+[0-9]{1,4})*\s*\]?$"


def rope_scaling_in(group: str) -> AlsoCalled:
    return AlsoCalled((f"{group}.rope_parameters",))


class Geometry(Options):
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
    rope_scaling: dict[str, Any] | None = None
    partial_rotary_factor: Annotated[float | None, Content()] = Field(
        None, gt=0, le=1, description="Share of a head that is rotated. Default: the target's."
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


class DraftOptions(Options):
    """An algorithm's group of options."""

    layers_option: ClassVar[str]
    """The one that lists target layers by their outputs, by its name within the group."""
    in_a_rehearsal: ClassVar[dict[str, object]]
    """Values that suit a twin. None takes the recipe's value away."""

    cross_entropy_share: Annotated[float, Content()] = Field(
        0.0,
        ge=0,
        le=1,
        description="Share of the loss that is cross-entropy on the stored token. The rest is KL.",
    )

    def footprint(self, facts: Facts, mlp: int) -> tuple[int, int, int]:
        """Roughly: the weights that it trains, its layers' passes for each token, and the logits
        for each token of a chunk."""
        raise NotImplementedError


def sized_by_the_twin(geometry: str) -> dict[str, object]:
    sizes = ("intermediate_size", "head_dim", "num_attention_heads", "num_key_value_heads")
    return dict.fromkeys(f"{geometry}.{size}" for size in sizes)
