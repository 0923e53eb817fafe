"""An assistant's `config.json`, which transformers and vLLM both read."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ....errors import StepError
from ....targets.config import TargetShape
from ....targets.mtp import GLOBAL, SLIDING, Attention, attention_of, kv_sources
from ..options import ASSISTANT_HIDDEN_SIZE, MLP_WIDENING, AssistantGeometry

_FIXED = {
    "hidden_activation": "gelu_pytorch_tanh",
    "attention_bias": False,
    "enable_moe_block": False,
    "use_double_wide_mlp": False,
    "attn_logit_softcapping": None,
}
_AS_THE_TARGET = (
    *("vocab_size", "num_attention_heads", "max_position_embeddings", "rms_norm_eps"),
    *("rope_parameters", "sliding_window", "bos_token_id", "eos_token_id", "pad_token_id"),
)


@dataclass(frozen=True)
class AssistantConfig:
    """The sizes of an assistant, and the attention of each of its layers."""

    keys: dict[str, Any]
    """The whole `config.json`, so that an export keeps what a published assistant states."""
    hidden_size: int
    intermediate_size: int
    heads: int
    norm_eps: float
    layers: list[Attention]
    centroids: int
    top_centroids: int

    @classmethod
    def _of(cls, keys: dict[str, Any]) -> "AssistantConfig":
        text, centroids = keys["text_config"], 0
        if keys.get("use_ordered_embeddings"):
            centroids = keys.get("num_centroids", 2048)
        return cls(
            keys,
            text["hidden_size"],
            text["intermediate_size"],
            text["num_attention_heads"],
            text.get("rms_norm_eps", 1e-6),
            [attention_of(text, layer) for layer in range(text["num_hidden_layers"])],
            centroids,
            keys.get("centroid_intermediate_top_k", 32),
        )

    @classmethod
    def for_target(cls, target: TargetShape, geometry: AssistantGeometry) -> "AssistantConfig":
        fault = geometry.centroid_fault(target.vocab_size)
        if fault:
            raise StepError("bad-argument", fault)
        sliding, whole = (kv_sources(target.text)[kind] for kind in (SLIDING, GLOBAL))
        hidden = geometry.hidden_size or min(ASSISTANT_HIDDEN_SIZE, target.hidden_size)
        text = {key: target.text[key] for key in _AS_THE_TARGET if key in target.text}
        text |= {key: value for key, value in _FIXED.items() if value is not None}
        text |= dict.fromkeys(("hidden_size_per_layer_input", "vocab_size_per_layer_input"), 0)
        text |= dict.fromkeys(
            ("num_hidden_layers", "num_kv_shared_layers"), geometry.num_hidden_layers
        )
        text |= {
            "model_type": "gemma4_text",
            "hidden_size": hidden,
            "intermediate_size": geometry.intermediate_size or MLP_WIDENING * hidden,
            "layer_types": [SLIDING] * (geometry.num_hidden_layers - 1) + [GLOBAL],
            "head_dim": sliding.head_size,
            "num_key_value_heads": sliding.kv_heads,
            "global_head_dim": whole.head_size,
            "num_global_key_value_heads": whole.kv_heads,
            # Without it, the line above is not read.
            "attention_k_eq_v": True,
        }
        keys = {
            "architectures": ["Gemma4AssistantForCausalLM"],
            "model_type": "gemma4_assistant",
            "backbone_hidden_size": target.hidden_size,
            "use_ordered_embeddings": bool(geometry.num_centroids),
            "text_config": text,
        }
        if geometry.num_centroids:
            keys |= geometry.model_dump(include={"num_centroids", "centroid_intermediate_top_k"})
        return cls._of(keys)

    def _mismatches(self, target: TargetShape) -> list[str]:
        """The reasons why this assistant cannot draft for `target`."""
        text, sources = self.keys["text_config"], kv_sources(target.text)
        found = [f"{k} is {text[k]}" for k, value in _FIXED.items() if text.get(k, value) != value]
        ours = (self.keys["backbone_hidden_size"], text["vocab_size"])
        theirs = (target.hidden_size, target.vocab_size)
        if ours != theirs:
            found.append(f"it expects a hidden size and vocabulary of {ours}, not {theirs}")
        for own in self.layers:
            source = sources[own.kind]
            if (own.kv_heads, own.head_size) != (source.kv_heads, source.head_size):
                found.append(f"the KV of its layer {own.layer} is not shaped as the target's")
        if self.centroids and target.vocab_size % self.centroids:
            found.append(f"its {self.centroids} centroids do not divide the vocabulary")
        return found

    @classmethod
    def read(cls, folder: Path, target: TargetShape) -> "AssistantConfig":
        path = folder / "config.json"
        try:
            config = cls._of(json.loads(path.read_bytes()))
            mismatches = config._mismatches(target)
        except (OSError, ValueError) as error:
            raise StepError("missing-input", f"cannot read the draft's {path}: {error}") from None
        except (LookupError, TypeError, AttributeError) as error:
            mismatches = [f"it lacks {error}"]
        if mismatches:
            message = f"{path} is no Gemma 4 assistant for this target: {'; '.join(mismatches)}"
            raise StepError("unsupported-draft", message)
        return config
