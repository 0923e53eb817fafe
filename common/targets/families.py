"""What a model family needs, beyond what its `config.json` says."""

import os
import re
from dataclasses import dataclass, replace
from typing import Literal


@dataclass(frozen=True)
class Family:
    named: str = ""
    """A pattern for its checkpoints' names, to guess the family where nothing states it."""
    eagle3_in_vllm: bool | None = None
    """Whether vLLM hands out its inner states, which dumps and drafts need. None is unknown."""
    remote_code: bool | None = None
    """Whether it loads only with its own code. None is unknown."""
    latent_size: int | None = None
    """Values that latent attention caches for a token in a layer, in place of keys and values."""
    tokenizer_mode: str | None = None
    """It ships no chat template, and this is vLLM's encoder for it."""
    offline_variables: tuple[str, ...] = ()
    """A serving engine downloads a vocabulary as it starts, unless one of these is set."""
    mtp: Literal["native", "assistant"] | None = None
    """The kind of multi-token prediction that we can train for it."""


_PLAIN = Family(eagle3_in_vllm=True, remote_code=False)
_LATENT = 512 + 64

FAMILIES = {
    **dict.fromkeys(("llama", "qwen3"), _PLAIN),
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe"), replace(_PLAIN, mtp="native")),
    "gemma4": replace(_PLAIN, mtp="assistant"),
    **dict.fromkeys(("qwen2_5_vl", "qwen3_vl", "qwen3_omni_moe"), _PLAIN),
    **dict.fromkeys(("mistral3", "minimax_m2"), _PLAIN),
    **dict.fromkeys(
        ("deepseek_v3", "glm_moe_dsa", "kimi_k25"),
        Family(eagle3_in_vllm=True, remote_code=False, latent_size=_LATENT),
    ),
    **dict.fromkeys(("idefics3", "smolvlm"), Family(eagle3_in_vllm=False, remote_code=False)),
    "deepseek_v32": Family(
        r"deepseek-v3\.2(?!-exp)",
        eagle3_in_vllm=True,
        remote_code=False,
        latent_size=_LATENT,
        tokenizer_mode="deepseek_v32",
    ),
    "gpt_oss": Family(
        "gpt-oss",
        eagle3_in_vllm=True,
        remote_code=False,
        offline_variables=("TIKTOKEN_RS_CACHE_DIR", "TIKTOKEN_ENCODINGS_BASE"),
    ),
    "step3p5": Family(r"step-3\.5", eagle3_in_vllm=False, remote_code=True),
}

# What a repository holds beside the checkpoint that we load.
OTHER_FORMS = [
    "*.pth",
    "*.gguf",
    "*.onnx",
    "*.msgpack",
    "*.h5",
    "original/*",
    "metal/*",
    "onnx/*",
    "runs/*",
]

_FORMAT_SUFFIX = re.compile(
    r"([-_.](bf16|fp16|(nv|mx)?fp[48]|int[48]|[48]bit|w[48]a(4|8|16)|awq|gptq|bnb"
    r"|quanti[sz]ed|dynamic|static|block))+$"
)


def family_of(model_type: str | None, name: str) -> Family:
    if model_type:
        return FAMILIES.get(model_type.removesuffix("_text"), Family())
    guesses = (f for f in FAMILIES.values() if f.named and re.search(f.named, short_name(name)))
    return next(guesses, Family())


def short_name(name: str) -> str:
    """A Hub id, its folder in a mirror and its snapshot in the Hub's cache share this."""
    cached = re.search(r"/models--[^/]+?--([^/]+)/snapshots/[^/]+/?$", name)
    return (cached[1] if cached else os.path.basename(os.path.normpath(name))).lower()


def base_name(name: str) -> str:
    """What a checkpoint's name has in common with the names of its quantised variants."""
    return _FORMAT_SUFFIX.sub("", short_name(name))
