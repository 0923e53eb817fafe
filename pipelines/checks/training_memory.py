"""Whether training fits in the memory of a GPU: the draft, and a target that runs beside it."""

from collections.abc import Iterator

from common.targets.geometry import draft_width
from common.training.options import TrainOptions

from ..findings import Estimate, Finding, Result, Unchecked
from ..plan.plan import Plan
from ..plan.targets import PlannedTarget
from ..plan.tasks import MODEL, PlannedTask
from .gpus import NO_MEMORY, gpu_memory_gb
from .memory import ROUGHNESS

_CHUNK_TOKENS = 1024
_LENGTH = "training.training_seq_len"
_ROWS = "training.per_device_train_batch_size"


def _draft_gb(task: PlannedTask, target: PlannedTarget) -> tuple[float, str] | None:
    """What training the draft takes on one GPU, with its assumptions. None if it is not known."""
    hidden, vocabulary = target.facts.hidden_size, target.facts.vocab_size
    if not (hidden and vocabulary and isinstance(task.options, TrainOptions)):
        return None
    tokens = min(task.value(_LENGTH), 2**31) * min(task.value(_ROWS), 2**31)
    mlp = draft_width(hidden, target.facts.intermediate_size)
    trained, steps, logits = task.options.draft.footprint(target.facts, mlp)
    # Weight, gradient and the two moments of AdamW, in 4 bytes each.
    state = 16.0 * trained
    if task.value("training.parallelism") == "fsdp":
        state /= max(task.source.slurm.gpus, 1)
    frozen = 2 * 4 * vocabulary * hidden
    # Logits exist for one chunk of tokens at a time.
    activations = 4 * min(tokens, _CHUNK_TOKENS) * logits
    activations += 4 * tokens * steps * (2 * mlp + 10 * hidden)
    assumptions = (
        f"a draft of {trained / 1e6:.0f}M parameters with AdamW, the target's embeddings and head, "
        f"and {steps} passes of a layer over {tokens} tokens, all in 32 bits"
    )
    return (state + frozen + activations) / 1e9, assumptions


def _no_room_for_target(
    task: PlannedTask, target: PlannedTarget, live_gb: float, draft_gb: float, available: float
) -> Finding:
    least = live_gb
    if not target.facts.gb:
        least /= ROUGHNESS
    at = task.source_of("data.engine")
    if at.built_in:
        at = task.source_of(task.option_with(MODEL))
    beside = ""
    if draft_gb:
        beside = f" beside {draft_gb:.0f} GB for the draft"
    return Finding.of(
        least > available,
        "gpu-memory",
        f"{task.name} trains online, so each GPU holds the whole target, {live_gb:.0f} GB{beside}, "
        f"but one has {available:.0f} GB",
        at,
        f"give the target GPUs of its own with pipeline.{task.name}.args.data.engine=vllm and "
        "data.engine_gpus; or dump first (extend eagle3)",
    )


def training_fits_gpu(task: PlannedTask, target: PlannedTarget, plan: Plan) -> Iterator[Result]:
    if not task.makes("draft"):
        return
    draft_gb, assumptions = _draft_gb(task, target) or (0.0, "a draft of unknown size")
    live_gb = 0.0
    if task.live_engine == "hf":
        live_gb = target.facts.gb or target.facts.counted_gb or 0
        if live_gb:
            assumptions += f"; the whole target, {live_gb:.4g} GB, beside it"
        else:
            yield Unchecked(f"whether the weights fit: the size of {target.name} is not known")
    needed, available = live_gb + draft_gb, gpu_memory_gb(plan)
    if not needed:
        return
    yield Estimate(task.name, "GPU memory", needed, available, assumptions)
    if available is None:
        yield Unchecked(NO_MEMORY)
        return
    if needed <= available or task.source.slurm.gpus_per_node == 0:
        return
    if live_gb > available or draft_gb <= available:
        yield _no_room_for_target(task, target, live_gb, draft_gb, available)
        return
    at = task.source_of(_LENGTH)
    if task.value(_ROWS) > 1:
        at = task.source_of(_ROWS)
    message = f"{task.name} may need {needed:.0f} GB on each GPU, and one has {available:.0f} GB"
    yield Finding.warning("gpu-memory", message, at, f"lower {_ROWS} or {_LENGTH}")
