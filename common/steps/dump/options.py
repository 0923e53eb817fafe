"""The options of the dump."""

import re
from typing import Annotated

from pydantic import Field, field_validator

from ...drafts.table import ALGORITHMS
from ...options.declaration import AlsoCalled, Content, Reads, Writes
from ..declaration import EngineStepOptions

_BY_GROUP = {name: a for a in ALGORITHMS.values() for name in (a.option_group, a.name)}
_LIST = re.compile(r"\[?\s*\d{1,4}([\s,]+\d{1,4})*\s*\]?")


class DumpOptions(EngineStepOptions):
    """Store the target's hidden states for every token of every conversation."""

    shardable = True
    starts_on_a_share = True

    input_data: Annotated[str, Reads(("conversations", "prompts"))] = Field(
        min_length=1, description="A query's folder, or conversations that were written elsewhere."
    )
    output_dir: Annotated[str, Writes("hidden-states")] = Field(
        min_length=1, description="The folder for the hidden states."
    )
    max_seq_len: Annotated[int, Content()] = Field(
        8192, ge=3, description="Cut each sample to this many tokens."
    )
    aux_layers: Annotated[str, Content()] = Field(
        "eagle",
        description="`eagle`, or layers such as `1,14,26`, counted by their outputs as "
        "Model-Optimizer does. Manifests and exports count by inputs, which is one more.",
    )
    debug_max_num_conversations: Annotated[int | None, Content(), AlsoCalled(("num_samples",))] = (
        Field(None, ge=1, description="Use only the first so many conversations.")
    )
    min_share: float = Field(
        0.9, gt=0, le=1, description="Go on if the query finished this share of its prompts."
    )
    batch_tokens: int = Field(16384, ge=1, description="Tokens in a batch, padding included.")
    answer_only_loss: bool = Field(
        True, description="No effect: masks are always stored. See `training.answer_only_loss`."
    )
    moe_tp: int = Field(
        1, ge=1, description="GPUs that share an expert. No effect on transformers."
    )

    @field_validator("aux_layers")
    @classmethod
    def _names_layers(cls, text: str) -> str:
        if text not in _BY_GROUP and not _LIST.fullmatch(text):
            raise ValueError(f"it must be one of {', '.join(_BY_GROUP)}, or a list such as 1,14,26")
        return text

    def layers(self, depth: int) -> list[int]:
        """The layers whose inputs are stored."""
        if self.aux_layers in _BY_GROUP:
            return list(_BY_GROUP[self.aux_layers].default_layers(depth))
        return sorted({int(number) + 1 for number in re.findall(r"\d+", self.aux_layers)})
