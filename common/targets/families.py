"""What is particular to each model family, beyond what its `config.json` says.

To add a family, add one entry to `FAMILIES`. A family with no entry works too, if transformers
runs it. The dry run then reports what it could not check.
"""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal


@dataclass(frozen=True)
class Family:
    """The facts about one `model_type`. None means that a fact is not known."""

    named: str = ""
    """A pattern for its checkpoints' names, to guess the family where nothing states it."""
    eagle3_in_vllm: bool | None = None
    """Whether vLLM hands out its inner states, which dumps and drafts need."""
    vllm_class_overrides: Mapping[str, str] = field(default_factory=dict)
    """Where vLLM's class on a GPU gives wrong states: by architecture, a class that is right."""
    vllm_flags: Mapping[str, object] = field(default_factory=dict)
    """Flags without which vLLM may crash on it. Each step sets them, unless the recipe does."""
    remote_code: bool | None = None
    """Whether it loads only with its own code."""
    latent_size: int | None = None
    """Values that latent attention caches for a token in a layer, in place of keys and values."""
    has_gated_delta_nets: bool = False
    """Whether it has Qwen3.5's recurrent layers, whose size then follows from a `model` block."""
    tokenizer_mode: str | None = None
    """It ships no chat template, and this is vLLM's encoder for it."""
    mtp: Literal["native", "appended", "assistant"] | None = None
    """The kind of multi-token prediction that we can train for it. docs/mtp.md has the kinds."""
    named_with_other_mtp: str = ""
    """A pattern for the names of its checkpoints whose MTP heads we cannot train."""
    llama_class: str = ""
    """Its class in transformers, if `engines/hf/llama.py` repeats that class's forward pass."""
    nearest_native: str = ""
    """For a twin, where its class ships with the checkpoint: the nearest type in transformers."""
    twin_is_text_only: bool = False
    """Its vision tower is a fixed network of timm's, which no config can shrink."""
    published_config: Mapping[str, Any] = field(default_factory=dict)
    """For a twin: the keys in which its published checkpoints differ from its class's defaults."""

    @property
    def holds_its_head(self) -> bool:
        """Whether its MTP head lies in the target's own checkpoint."""
        return self.mtp in ("native", "appended")


def _qwen_rope(sections: list[int]) -> dict[str, Any]:
    rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_interleaved": True}
    return {"rope_parameters": rope | {"mrope_section": sections}}


def _rope_sections(sections: list[int], factor: float = 1.0) -> dict[str, Any]:
    rope: dict[str, Any] = {"mrope_section": sections}
    if factor != 1:
        rope["partial_rotary_factor"] = factor
    return {"rope_parameters": rope}


_USUAL = Family(eagle3_in_vllm=True, remote_code=False)
_LATENT = replace(_USUAL, latent_size=512 + 64)
_GENERIC_DEEPSEEK = "vllm.model_executor.models.deepseek_v2"
_HUNYUAN = Family(published_config={"head_dim": 128})
_QWEN3_5 = replace(
    _USUAL,
    has_gated_delta_nets=True,
    mtp="native",
    published_config={
        "text_config": _qwen_rope([11, 11, 10]),
        "vision_config": {"out_hidden_size": 2048},
    },
)
_GLM_V = Family(published_config={"text_config": _rope_sections([8, 12, 12], factor=0.5)})
_QWEN2_VL = {"text_config": _rope_sections([16, 24, 24])}

FAMILIES = {
    "bamba": Family(published_config={"attn_layer_indices": [9, 18, 27]}),
    "deepseek_v2": Family(published_config={"num_experts_per_tok": 6, "first_k_dense_replace": 1}),
    "deepseek_v3": replace(_LATENT, mtp="appended"),
    "deepseek_v32": replace(
        _LATENT,
        named=r"deepseek-v3\.2(?!-exp)",
        tokenizer_mode="deepseek_v32",
        named_with_other_mtp=r"^deepseek-v(3\.[2-9]|[4-9])",
        vllm_class_overrides={
            "DeepseekV32ForCausalLM": f"{_GENERIC_DEEPSEEK}:DeepseekV3ForCausalLM"
        },
    ),
    "dots1": Family(
        published_config={"n_routed_experts": 128, "n_shared_experts": 2, "num_experts_per_tok": 6}
    ),
    "gemma3n": Family(eagle3_in_vllm=False, remote_code=False, twin_is_text_only=True),
    "gemma4": replace(_USUAL, mtp="assistant"),
    "glm4_moe": Family(mtp="appended"),
    "glm4_moe_lite": Family(mtp="appended"),
    "glm4v": _GLM_V,
    "glm4v_moe": _GLM_V,
    "glm_moe_dsa": replace(
        _LATENT,
        named_with_other_mtp="^glm-[5-9]",
        vllm_class_overrides={"GlmMoeDsaForCausalLM": f"{_GENERIC_DEEPSEEK}:GlmMoeDsaForCausalLM"},
    ),
    "gpt_oss": replace(_USUAL, named="gpt-oss"),
    "granitemoehybrid": Family(
        published_config={"num_hidden_layers": 6, "layer_types": [*["mamba"] * 5, "attention"]}
    ),
    "hunyuan_v1_dense": _HUNYUAN,
    "hunyuan_v1_moe": _HUNYUAN,
    "idefics3": Family(
        eagle3_in_vllm=False,
        remote_code=False,
        published_config={
            "scale_factor": 4,
            "vision_config": {"image_size": 512, "patch_size": 16},
        },
    ),
    "kimi_k2": Family(nearest_native="deepseek_v3"),
    "kimi_k25": _LATENT,
    "lfm2_moe": Family(
        published_config={
            "num_hidden_layers": 24,
            "layer_types": ["conv", "conv", "full_attention", "conv"] * 6,
        }
    ),
    "llama": replace(_USUAL, llama_class="LlamaForCausalLM"),
    # vLLM's recipe for it avoids whole CUDA graphs, in which it has met illegal memory accesses.
    "minimax_m2": replace(
        _USUAL, vllm_flags={"compilation-config": {"cudagraph_mode": "PIECEWISE"}}
    ),
    "mistral": Family(llama_class="MistralForCausalLM"),
    "mistral3": replace(
        _USUAL,
        published_config={
            "text_config": {"model_type": "ministral3"},
            "tie_word_embeddings": False,
        },
    ),
    "nemotron": Family(published_config={"num_key_value_heads": 8}),
    "qwen2": Family(llama_class="Qwen2ForCausalLM"),
    "qwen2_5_vl": replace(_USUAL, published_config=_QWEN2_VL),
    "qwen2_vl": Family(published_config=_QWEN2_VL),
    "qwen3": replace(_USUAL, llama_class="Qwen3ForCausalLM"),
    "qwen3_5": _QWEN3_5,
    "qwen3_5_moe": _QWEN3_5,
    "qwen3_omni_moe": replace(
        _USUAL,
        published_config={
            "thinker_config": {
                "vision_start_token_id": 151652,
                "text_config": {"head_dim": 128, **_qwen_rope([24, 20, 20])},
            }
        },
    ),
    "qwen3_vl": replace(_USUAL, published_config={"text_config": _qwen_rope([24, 20, 20])}),
    "smolvlm": Family(eagle3_in_vllm=False, remote_code=False),
    "step3p5": Family(
        named=r"step-3\.5",
        eagle3_in_vllm=False,
        remote_code=True,
        nearest_native="step3p7",
        published_config={
            "text_config": {
                "sliding_window": 512,
                "num_hidden_layers": 8,
                "layer_types": ["full_attention", *["sliding_attention"] * 3] * 2,
            }
        },
    ),
}
OTHER_MTP_HEADS = (
    "We train the MTP heads of Qwen3.5 and 3.6, DeepSeek-V3 and R1, and GLM-4.5 to 4.7, and "
    "assistants for Gemma 4. Heads with sparse attention, as in DeepSeek-V3.2 and GLM-5, are not "
    "among them"
)


_FORMAT_SUFFIX = re.compile(
    r"([-_.](bf16|fp16|(nv|mx)?fp[48]|int[48]|[48]bit|w[48]a(4|8|16)|awq|gptq|bnb"
    r"|quanti[sz]ed|dynamic|static|block))+$"
)


def family_of(model_type: str | None, name: str) -> Family:
    if model_type:
        return FAMILIES.get(model_type.removesuffix("_text"), Family())
    guesses = (f for f in FAMILIES.values() if f.named and re.search(f.named, short_name(name)))
    return next(guesses, Family())


def has_other_mtp_head(name: str) -> bool:
    """Whether a checkpoint's name tells that we cannot train its MTP head."""
    patterns = (family.named_with_other_mtp for family in FAMILIES.values())
    return any(pattern and re.search(pattern, short_name(name)) for pattern in patterns)


def short_name(name: str) -> str:
    """A Hub id, its folder in a mirror and its snapshot in the Hub's cache share this."""
    cached = re.search(r"/models--[^/]+?--([^/]+)/snapshots/[^/]+/?$", name)
    return (cached[1] if cached else os.path.basename(os.path.normpath(name))).lower()


def base_name(name: str) -> str:
    """What a checkpoint's name has in common with the names of its quantised variants."""
    return _FORMAT_SUFFIX.sub("", short_name(name))
