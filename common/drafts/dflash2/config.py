"""The shape of a DFlash 2 draft."""

from dataclasses import dataclass
from typing import Any

from ..dflash.config import DflashConfig
from .options import Dflash2Options

_SIZES = ("conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k")
_SCALES = ("input_embedding_scale", "output_multiplier", "final_logit_softcapping")


@dataclass(frozen=True, kw_only=True)
class Dflash2Config(DflashConfig):
    algorithm = "dflash2"
    architecture = "DFlash2DraftModel"

    conv_kernel_size: int
    conv_group_size: int
    selector_rank: int
    selector_top_k: int
    input_embedding_scale: float | None = None
    output_multiplier: float | None = None
    """A factor on the candidates' logits."""
    final_logit_softcapping: float | None = None

    def refusals(self) -> list[str]:
        found = [f"{key} is {size}" for key, size in self.keys_named(*_SIZES).items() if size < 1]
        if not found and self.hidden_size % self.conv_group_size:
            found.append(f"conv_group_size does not divide the hidden size, {self.hidden_size}")
        if self.selector_top_k > self.vocab_size:
            found.append("selector_top_k is larger than the vocabulary")
        if self.draft_vocab_size != self.vocab_size:
            found.append(f"draft_vocab_size is {self.draft_vocab_size}, and not the whole")
        return super().refusals() + found

    @classmethod
    def own_fields(cls, options: Dflash2Options) -> dict[str, Any]:
        return options.model_dump(include=set(_SIZES))

    def own_keys(self) -> dict[str, Any]:
        return {key: value for key, value in super().own_keys().items() if value is not None}

    def native_keys(self, dtype: str) -> dict[str, Any]:
        keys = super().native_keys(dtype)
        keys["dflash_config"] |= self.own_keys()
        return keys

    def speculators_keys(self, dtype: str) -> dict[str, Any] | None:
        # vLLM reads no scale from that form.
        if any(self.keys_named(*_SCALES).values()):
            return None
        return super().speculators_keys(dtype)
