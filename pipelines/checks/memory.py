"""Estimates of GPU memory, compared with what the profile says a GPU has."""

import math
from collections.abc import Iterator

from common.targets.geometry import draft_width
from common.training.options import TrainOptions

from ..findings import Estimate, Finding, Result, Unchecked
from ..plan.plan import Plan
from ..plan.targets import PlannedTarget
from ..plan.tasks import LENGTH, MODEL, PlannedTask
from .gpus import Gpu, Ranks

# Makers write GB and mean GiB.
_GIB = 2**30 / 1e9
# How far a count from the shapes may lie above the real size.
_ROUGHNESS = 1.25
_CHUNK_TOKENS = 1024
_NO_MEMORY = "GPU memory: no cluster profile gives gpu_memory_gb or a known gpu_type"


def _gpu_gb(plan: Plan) -> float | None:
    stated = Gpu.of(plan.recipe.profile).gb
    if stated and plan.destination.executor == "slurm":
        return stated * _GIB
    return None


def _cache_gb(target: PlannedTarget, ranks: Ranks, tokens: int) -> float:
    """Of one sequence in 16 bits, on one GPU. A latent cache is copied to every tensor rank."""
    facts, latent = target.facts, target.family.latent_size
    heads = facts.kv_heads or facts.attention_heads or 1
    head_size = facts.head_size or (facts.hidden_size or 0) // (facts.attention_heads or 1)
    values = facts.cache_values or (facts.layers or 0) * (latent or 2 * heads * head_size)
    tensor_shares = 1 if latent else min(ranks.tensor, heads)
    shares = tensor_shares * ranks.pipeline if ranks.is_server else ranks.holders
    return 2 * values * tokens / shares / 1e9


def _too_small(
    task: PlannedTask, ranks: Ranks, needed: float, available: float, sure: bool
) -> Finding:
    wanted = math.ceil(min(ranks.holders * needed / available, 1e6))
    fix = f"raise the tensor parallel size, and the GPUs with it, to at least {wanted}"
    if not ranks.is_server:
        fix = f"give it at least {wanted} GPUs in one node, or use a serving engine on several"
    sized = ranks.is_server and task.gives("tensor_parallel_size")
    return Finding.of(
        sure,
        "gpu-memory",
        f"weights and KV cache need {needed:.0f} GB on each of {ranks.holders} GPUs, "
        f"but {task.name} can use {available:.0f} GB of one",
        task.source_of("tensor_parallel_size" if sized else task.option_with(MODEL)),
        f"{fix}, or use a quantised checkpoint",
    )


def weights_fit_gpus(task: PlannedTask, target: PlannedTarget, plan: Plan) -> Iterator[Result]:
    ranks, facts = Ranks.of(task, plan), target.facts
    if ranks is None:
        return
    size = facts.gb or facts.counted_gb
    if not ranks.holders or not size:
        why = f"the size of {target.name} is not known" if ranks.holders else "it asks for no GPU"
        yield Unchecked(f"whether the weights fit: {why}")
        return
    tokens = task.value("max_model_len") or task.value(task.option_with(LENGTH)) or 0
    weights = max(size / ranks.holders - (task.value("cpu_offload_gb") or 0), 0)
    cache, gpu = _cache_gb(target, ranks, min(tokens, 2**31)), _gpu_gb(plan)
    share = task.value("gpu_memory_utilization") or 1
    available = gpu * share if gpu else None
    assumptions = (
        f"each GPU holds 1/{ranks.holders} of {size:.4g} GB of weights"
        f"{'' if facts.gb else ' (counted from the config)'}, and {cache:.2g} GB of 16-bit "
        f"KV cache for one sequence of {tokens} tokens; activations are left out"
    )
    yield Estimate(task.name, "GPU memory", weights + cache, available, assumptions)
    if available is None:
        yield Unchecked(_NO_MEMORY)
    elif weights + cache > available:
        # Only a config tells which layers cache, and the engine may be told to quantise.
        exact_cache = facts.cache_values and "kv_cache_dtype" not in task.engine_flags.passed_on
        least = weights / (1 if facts.gb else _ROUGHNESS) + (cache if exact_cache else 0)
        sure = least > available and not task.value("quantization")
        yield _too_small(task, ranks, weights + cache, available, sure)


def draft_fits_gpu(task: PlannedTask, target: PlannedTarget, plan: Plan) -> Iterator[Result]:
    hidden, vocabulary = target.facts.hidden_size, target.facts.vocab_size
    names = ["training.training_seq_len", "training.per_device_train_batch_size"]
    length, rows = (min(task.value(name) or 0, 2**31) for name in names)
    if not (hidden and vocabulary and length and rows and isinstance(task.options, TrainOptions)):
        return
    tokens, mlp = length * rows, draft_width(hidden, target.facts.intermediate_size)
    trained, steps, logits = task.options.draft.footprint(target.facts, mlp)
    sharded = task.value("training.parallelism") == "fsdp"
    state = 16 * trained / (max(task.source.slurm.gpus, 1) if sharded else 1)
    frozen = 2 * 4 * vocabulary * hidden
    # Logits exist for one chunk of tokens at a time.
    activations = 4 * min(tokens, _CHUNK_TOKENS) * logits + 4 * tokens * steps * (
        2 * mlp + 10 * hidden
    )
    live = 0.0
    if task.live_engine == "hf":
        live = target.facts.gb or target.facts.counted_gb or 0
    needed, available = live + (state + frozen + activations) / 1e9, _gpu_gb(plan)
    assumptions = (
        f"a draft of {trained / 1e6:.0f}M parameters with AdamW, the target's embeddings and head, "
        f"and {steps} passes of a layer over {tokens} tokens, all in 32 bits"
    )
    if live:
        assumptions += f"; the whole target, {live:.4g} GB, beside it"
    yield Estimate(task.name, "GPU memory", needed, available, assumptions)
    if available is None:
        yield Unchecked(_NO_MEMORY)
    elif needed > available and task.source.slurm.gpus_per_node != 0:
        message = (
            f"{task.name} may need {needed:.0f} GB on each GPU, and one has {available:.0f} GB"
        )
        fix = "set data.engine=vllm, or dump first" if live else f"lower {names[1]} or {names[0]}"
        yield Finding.warning("gpu-memory", message, task.source_of(names[rows > 1]), fix)
