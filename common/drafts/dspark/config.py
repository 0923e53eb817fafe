"""The shape of a DSpark draft."""

from dataclasses import dataclass
from typing import Any, ClassVar

from ..dflash.config import DflashConfig
from .options import DsparkOptions


@dataclass(frozen=True, kw_only=True)
class DsparkConfig(DflashConfig):
    algorithm = "dspark"
    # vLLM can take `DSparkDraftModel` for the draft inside a DeepSeek-V4 checkpoint.
    architecture = "Qwen3DSparkModel"
    fixed: ClassVar[dict[str, object]] = {
        **{key: value for key, value in DflashConfig.fixed.items() if key != "sample_from_anchor"},
        "markov_head_type": "vanilla",
        "dspark_draft_topk": None,
    }

    markov_rank: int
    enable_confidence_head: bool = False
    confidence_head_with_markov: bool = False
    """Whether the confidence head also reads the previous token's row of `markov_w1`."""

    def refusals(self) -> list[str]:
        found = super().refusals()
        if self.markov_rank < 1:
            found.append(f"markov_rank is {self.markov_rank}")
        return found

    @classmethod
    def own_fields(cls, options: DsparkOptions) -> dict[str, Any]:
        names = {"markov_rank", "sample_from_anchor", "enable_confidence_head"}
        reads_token = {"confidence_head_with_markov": options.enable_confidence_head}
        return options.model_dump(include=names) | reads_token

    def own_keys(self) -> dict[str, Any]:
        return super().own_keys() | {"markov_head_type": "vanilla"}

    @classmethod
    def respelt(cls, keys: dict[str, Any]) -> dict[str, Any]:
        # Model-Optimizer's head always reads both.
        if keys.pop("use_confidence_head", False):
            keys |= {"enable_confidence_head": True, "confidence_head_with_markov": True}
        return keys

    def native_keys(self, dtype: str) -> dict[str, Any]:
        """Engines read DSpark's keys at the top. The layout is stated, as their defaults differ."""
        keys = super().native_keys(dtype)
        top = {name: keys["dflash_config"][name] for name in ("mask_token_id", "target_layer_ids")}
        return keys | top | self.own_keys() | self.keys_named("sample_from_anchor")
