"""The shape of a DFlash draft."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ...formats.names import as_output_ids
from ...targets.config import TargetShape
from ..config import DraftConfig, sizes_for, without_nulls
from .options import DflashOptions

ARCHITECTURE = "DFlashDraftModel"
_LAYERS = "aux_hidden_state_layer_ids"
_OUTER = (_LAYERS, "mask_token_id", "block_size", "draft_vocab_size")
_FIXED: dict[str, object] = {"model_type": "qwen3", "hidden_act": "silu", "attention_bias": False}
# Kinds of masks and blocks that vLLM knows and we lack, so all must be off.
_PLAIN: dict[str, object] = dict.fromkeys(
    ("causal", "is_causal", "use_swa", "sliding_layers", "sample_from_anchor"), False
)


def _flattened(stored: dict[str, Any]) -> dict[str, Any]:
    """A native or `speculators` config as one flat mapping, with layers counted by their inputs."""
    stored = without_nulls(stored)
    if "transformer_layer_config" in stored:
        outer = {key: stored[key] for key in (*_OUTER, "sample_from_anchor") if key in stored}
        causal = not stored.get("sliding_window_non_causal", True)
        stored = without_nulls(stored["transformer_layer_config"]) | outer | {"causal": causal}
    stored |= without_nulls(stored.get("dflash_config", {}))
    if "target_layer_ids" in stored:
        stored[_LAYERS] = sorted(layer + 1 for layer in stored["target_layer_ids"])
    return stored | {"sliding_layers": "sliding_attention" in stored.get("layer_types", ())}


@dataclass(frozen=True)
class DflashConfig(DraftConfig):
    num_hidden_layers: int
    block_size: int
    mask_token_id: int
    aux_hidden_state_layer_ids: list[int]

    @property
    def layers(self) -> list[int]:
        return self.aux_hidden_state_layer_ids

    @classmethod
    def for_target(
        cls, target: TargetShape, layers: Sequence[int], options: DflashOptions, mask_token: int
    ) -> "DflashConfig":
        geometry = options.dflash_architecture_config
        return cls(
            **sizes_for(target, geometry, options.draft_positions),
            draft_vocab_size=min(options.draft_vocab_size or target.vocab_size, target.vocab_size),
            num_hidden_layers=geometry.num_hidden_layers,
            block_size=options.dflash_block_size,
            mask_token_id=mask_token,
            aux_hidden_state_layer_ids=sorted(layers),
        )

    def _shared_keys(self, dtype: str) -> dict[str, Any]:
        return {"dtype": dtype, "tie_word_embeddings": False} | _FIXED | asdict(self)

    def native_keys(self, dtype: str) -> dict[str, Any]:
        keys = self._shared_keys(dtype)
        # This form counts layers by their outputs.
        outputs = as_output_ids(keys.pop(_LAYERS))
        own = {"mask_token_id": keys.pop("mask_token_id"), "target_layer_ids": outputs}
        keys |= self.rope_keys_for_sglang
        return {"architectures": [ARCHITECTURE]} | keys | {"dflash_config": own}

    def speculators_keys(self, dtype: str) -> dict[str, Any]:
        layer = self._shared_keys(dtype)
        outer = {key: layer.pop(key) for key in _OUTER} | {"sliding_window_non_causal": True}
        named = {"architectures": [ARCHITECTURE], "speculators_model_type": "dflash"}
        return named | outer | {"dtype": dtype, "transformer_layer_config": layer}

    @classmethod
    def read(cls, folder: Path) -> "DflashConfig":
        """Read a config in the native form or in that of `speculators`, whoever wrote it."""
        return cls._read(folder, _flattened, _FIXED | _PLAIN, 1_000_000.0)
