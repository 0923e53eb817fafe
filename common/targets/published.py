"""The `model` blocks of the example recipes, by which the dry run knows a copy of one.

A model needs no entry here. One that has none is only not recognised when its block is copied.
"""

from .facts import Facts
from .families import short_name

SHAPE = ("type", "layers", "hidden_size", "attention_heads", "kv_heads", "head_size", "vocab_size")
"""The facts that a model shares with its fine-tunes and its quantised variants."""

# By Hub id: the facts of `SHAPE` in that order, and the weights.
PUBLISHED = {
    "deepseek-ai/DeepSeek-V3.2": Facts(
        "deepseek_v32", 61, 7168, 128, None, None, 129280, format="fp8", gb=685
    ),
    "google/gemma-4-31B-it": Facts("gemma4", 60, 5376, 32, 16, 256, 262144, format="bf16", gb=62.5),
    "HuggingFaceTB/SmolLM2-135M-Instruct": Facts(
        "llama", 30, 576, 9, 3, None, 49152, format="bf16", gb=0.27
    ),
    "HuggingFaceTB/SmolVLM-256M-Instruct": Facts(
        "idefics3", 30, 576, 9, 3, None, 49280, format="bf16", gb=0.51
    ),
    "MiniMaxAI/MiniMax-M2.5": Facts(
        "minimax_m2", 62, 3072, 48, 8, 128, 200064, format="fp8", gb=230
    ),
    "mistralai/Ministral-3-14B-Instruct-2512-BF16": Facts(
        "mistral3", 40, 5120, 32, 8, 128, 131072, format="bf16", gb=28
    ),
    "mistralai/Ministral-3-8B-Instruct-2512-BF16": Facts(
        "mistral3", 34, 4096, 32, 8, 128, 131072, format="bf16", gb=18
    ),
    "moonshotai/Kimi-K2.5": Facts(
        "kimi_k25", 61, 7168, 64, None, None, 163840, format="int4", gb=595
    ),
    "nvidia/Kimi-K2.5-NVFP4": Facts(
        "kimi_k25", 61, 7168, 64, None, None, 163840, format="nvfp4", gb=591
    ),
    "openai/gpt-oss-20b": Facts("gpt_oss", 24, 2880, 64, 8, 64, 201088, format="mxfp4", gb=14),
    "Qwen/Qwen3-8B": Facts("qwen3", 36, 4096, 32, 8, 128, 151936, format="bf16", gb=16.4),
    "Qwen/Qwen3-Omni-30B-A3B-Instruct": Facts(
        "qwen3_omni_moe", 48, 2048, 32, 4, 128, 152064, format="bf16", gb=70.5
    ),
    "Qwen/Qwen3.5-27B": Facts("qwen3_5", 64, 5120, 24, 4, 256, 248320, format="bf16", gb=54),
    "Qwen/Qwen3.5-35B-A3B": Facts(
        "qwen3_5_moe", 40, 2048, 16, 2, 256, 248320, format="bf16", gb=70
    ),
    "Qwen/Qwen3.5-9B": Facts("qwen3_5", 32, 4096, 16, 4, 256, 248320, format="bf16", gb=18),
    "Qwen/Qwen3.6-35B-A3B": Facts(
        "qwen3_5_moe", 40, 2048, 16, 2, 256, 248320, format="bf16", gb=70
    ),
    "stepfun-ai/Step-3.5-Flash": Facts(
        "step3p5", 45, 4096, 64, 8, 128, 128896, format="bf16", gb=394
    ),
    "zai-org/GLM-5": Facts("glm_moe_dsa", 78, 6144, 64, None, None, 154880, format="bf16", gb=1488),
}
_BY_SHORT_NAME = {short_name(hub_id): facts for hub_id, facts in PUBLISHED.items()}


def published_facts(name: str) -> Facts | None:
    """The facts of the model with this Hub id, or with a folder that is named after it."""
    return _BY_SHORT_NAME.get(short_name(name))
