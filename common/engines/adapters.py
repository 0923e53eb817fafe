"""What each engine makes of a LoRA adapter. No heavy import: the dry run uses it."""

import json
import re

from ..targets.adapter import HEAD, MERGE_IT, Adapter, served_name
from .flags import Flags

_VLLM_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
"""The values that vLLM's `--max-lora-rank` may have, but for 1."""
_NAMED_ALIKE = frozenset(
    {"q_proj", "k_proj", "v_proj", "qkv_proj", "o_proj"}
    | {"gate_proj", "up_proj", "gate_up_proj", "down_proj", HEAD}
)
"""The modules that vLLM knows by the names that they have in transformers."""
_LOADING_FLAGS = ("lora_modules", "lora_paths")


def misplaced_adapter(flags: Flags) -> tuple[str, str] | None:
    """The flag that hands the engine an adapter behind the step's back, and that adapter.

    The engine would load it, and answer with the base model, which is what the step asks for.
    """
    for name in _LOADING_FLAGS:
        if name in flags.names:
            path = flags.value(name) or ""
            in_json = re.search(r'path"\s*:\s*"([^"]*)"', path)
            if in_json:
                path = in_json[1]
            elif path.startswith("{") or not path:
                path = "PATH"
            return f"--{name.replace('_', '-')}", path.split("=", 1)[-1]
    return None


def adapter_fault(engine: str, adapter: Adapter | None) -> str | None:
    """Why this engine would refuse the adapter, or apply it wrongly. None is one out of reach."""
    if engine == "trtllm":
        return f"we cannot give TensorRT-LLM an adapter. Use vLLM, or {MERGE_IT}"
    if adapter is None:
        return None
    config = adapter.config
    if engine == "hf" and adapter.changes_experts:
        return f"on transformers, we cannot add it to routed experts. Use vLLM, or {MERGE_IT}"
    if engine == "vllm" and adapter.rank > _VLLM_RANKS[-1]:
        return f"vLLM takes ranks up to {_VLLM_RANKS[-1]}, not {adapter.rank}: {MERGE_IT}"
    ignored = [key for key in ("use_rslora", "rank_pattern", "alpha_pattern") if config.get(key)]
    if engine == "sglang" and ignored:
        return f"SGLang ignores its {ignored[0]}, and would scale it wrongly. Use vLLM"
    return None


def _restriction(adapter: Adapter) -> Flags:
    """Keep vLLM from wrapping the modules that the adapter leaves alone.

    Its V1 runner would lend a draft the wrapped embedding, which on a CPU crashes in a batch.
    """
    kinds = {module.rpartition(".")[2] for module in adapter.modules}
    if not kinds or kinds - _NAMED_ALIKE or adapter.changes_experts:
        return Flags()
    return Flags.parse(["--lora-target-modules", *sorted(kinds)])


def vllm_adapter_flags(name: str, path: str, adapter: Adapter | None) -> Flags:
    """The flags with which vLLM serves the adapter `name`, from `path`, beside the base model.

    For one that is out of reach they suit any adapter, at the cost of memory.
    """
    module = f"{served_name(name)}={path}"
    if "," in path:
        module = json.dumps({"name": served_name(name), "path": path})
    flags = Flags.of({"enable-lora": True, "lora-modules": module})
    if adapter is None:
        return flags | Flags.of({"max-lora-rank": _VLLM_RANKS[-1]})
    room = next((rank for rank in _VLLM_RANKS if rank >= adapter.rank), adapter.rank)
    return flags | Flags.of({"max-lora-rank": room}) | _restriction(adapter)
