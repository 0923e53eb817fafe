"""The flags of the serving engines: typed where a check reads them, else only by name."""

import re
from typing import Annotated

from pydantic import BeforeValidator, Field

from ..options.declaration import AlsoCalled, Content, Options, canonical


def token_count(text: object) -> object:
    """vLLM reads 32k as 32,000 and 32K as 32,768. `auto` and -1 leave the length to it."""
    if text in ("auto", "-1"):
        return None
    short = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?)([kKmM])", str(text))
    units = {"k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}
    if short is None:
        return text
    return int(float(short[1]) * units[short[2]])


def _names(text: str) -> frozenset[str]:
    return frozenset(map(canonical, text.split()))


class ServingOptions(Options):
    pipeline_parallel_size: Annotated[int, AlsoCalled(("pp", "pp_size"))] = Field(
        1, ge=1, le=2**16, description="Stages over which the layers are spread."
    )
    port: int | None = Field(
        None, ge=0, le=65535, description="No effect: a server gets a free port, on loopback."
    )


class VllmOptions(ServingOptions):
    data_parallel_size: Annotated[int, AlsoCalled(("dp",))] = Field(
        1, ge=1, le=2**16, description="Replicas of the model."
    )
    gpu_memory_utilization: float = Field(
        0.92, gt=0, le=1, description="Share of each GPU for weights and KV cache."
    )
    cpu_offload_gb: float = Field(0, ge=0, description="Weights of each GPU to keep on the host.")
    max_model_len: Annotated[int | None, BeforeValidator(token_count)] = Field(
        None, ge=1, le=2**31, description="The longest sequence, in tokens."
    )
    max_num_seqs: int | None = Field(
        None, ge=1, description="Sequences in a batch. Default: as many as the step sends."
    )
    dtype: Annotated[str, Content()] = Field("auto", description="Type of weights and states.")
    tokenizer_mode: Annotated[str, Content()] = Field(
        "auto", description="The encoder of chats, for a target that needs one of vLLM's own."
    )
    quantization: Annotated[str | None, Content(), AlsoCalled(("q",))] = Field(
        None, description="The format in which to hold the weights."
    )


class SglangOptions(ServingOptions):
    gpu_memory_utilization: Annotated[float, AlsoCalled(("mem_fraction_static",))] = Field(
        0.9, gt=0, le=1, description="Share of each GPU for weights and KV cache."
    )


# The job decides these, whatever a recipe says.
PLACEMENT = _names("host port uds nnodes node-rank master-addr master-port dist-init-addr headless")

VLLM_FLAGS = _names(
    """
    additional-config all2all-backend allowed-local-media-path api-key api-server-count
    async-scheduling attention-backend attention-config block-size chat-template-content-format
    code-revision compilation-config config config-format data-parallel-address
    data-parallel-backend data-parallel-rank data-parallel-rpc-port data-parallel-size-local
    data-parallel-start-rank decode-context-parallel-size default-chat-template-kwargs
    disable-custom-all-reduce disable-hybrid-kv-cache-manager disable-log-stats
    disable-sliding-window disable-uvicorn-access-log distributed-executor-backend download-dir
    enable-auto-tool-choice enable-chunked-prefill enable-eplb enable-expert-parallel
    enable-flashinfer-autotune enable-log-outputs enable-log-requests enable-lora
    enable-prefix-caching enable-sleep-mode enforce-eager generation-config headless hf-config-path
    hf-overrides hf-token host kv-cache-dtype kv-cache-memory-bytes kv-events-config
    kv-transfer-config language-model-only limit-mm-per-prompt load-format logprobs-mode
    lora-dtype lora-modules lora-target-modules max-lora-rank max-loras
    mamba-block-size mamba-cache-dtype mamba-ssm-cache-dtype master-addr master-port
    max-cudagraph-capture-size max-log-len max-logprobs max-num-batched-tokens media-io-kwargs
    mm-encoder-tp-mode mm-processor-cache-gb mm-processor-cache-type model-class-overrides
    model-impl model-loader-extra-config moe-backend nnodes node-rank override-generation-config
    prefill-context-parallel-size reasoning-config reasoning-parser revision runner
    safetensors-load-strategy scheduling-policy seed served-model-name skip-mm-profiling
    skip-tokenizer-init speculative-config structured-outputs-config tokenizer tokenizer-revision
    tool-call-parser uvicorn-log-level
    """
)
"""Flags that every supported release has."""
VLLM_REMOVED_FLAGS: dict[str, tuple[int, ...]] = {
    "disable_cascade_attn": (0, 35),
    "mamba_cache_mode": (0, 35),
    "swap_space": (0, 32),
}
"""Flags that older recipes have, each with the first supported release that refuses it."""
SGLANG_FLAGS = _names(
    """
    attention-backend chunked-prefill-size context-length disable-cuda-graph
    disable-radix-cache dp-size dtype enable-dp-attention enable-lora ep host kv-cache-dtype
    load-format log-level lora-paths max-lora-rank max-prefill-tokens max-running-requests
    max-total-tokens page-size quantization
    random-seed reasoning-parser served-model-name speculative-eagle-topk
    speculative-num-draft-tokens speculative-num-steps tokenizer-mode tool-call-parser
    """
)
TRTLLM_FLAGS = _names(
    """
    backend cluster_size config cp_size custom_tokenizer enable_chunked_prefill
    extra_llm_api_options free_gpu_memory_fraction gpus_per_node host
    kv_cache_free_gpu_memory_fraction log_level max_batch_size max_beam_width max_num_tokens
    max_seq_len moe_expert_parallel_size num_postprocess_workers reasoning_parser revision
    tokenizer tool_parser
    """
)
