"""A short recipe for a new model: its facts, and sizes that fit the cluster."""

import json
import math
import re
from dataclasses import dataclass

from common.targets.facts import Facts
from common.targets.families import Family

VLLM_IMAGE = "vllm/vllm-openai:v0.33.0"
# Of a GPU's memory. The rest is for the KV cache and activations.
_SHARE_FOR_WEIGHTS = 0.75


@dataclass(frozen=True)
class NodeSize:
    gpus: int
    gpu_gb: float


def parallel_sizes(facts: Facts, node: NodeSize) -> tuple[int, int]:
    """Tensor and pipeline sizes. Pipeline stages come in where the heads allow no more ranks."""
    needed = math.ceil((facts.gb or facts.counted_gb or 0) / (node.gpu_gb * _SHARE_FOR_WEIGHTS))
    heads, kv_heads = facts.attention_heads or 2**10, facts.kv_heads or 1
    possible = [
        size
        for size in (2**power for power in range(7))
        if heads % size == 0 and (kv_heads % size == 0 or size % kv_heads == 0)
    ]
    tensor = next((size for size in possible if size >= needed), possible[-1])
    return tensor, max(math.ceil(needed / tensor), 1)


def _text(value: object) -> str:
    plain = re.fullmatch(r"[A-Za-z/][\w./:-]*[\w/]", str(value))
    if plain or not isinstance(value, str):
        return str(value)
    return json.dumps(value)


def _lines(values: dict[str, object], indent: int) -> list[str]:
    return [f"{' ' * indent}{k}: {_text(v)}" for k, v in values.items() if v is not None]


def _model_block(hub_id: str | None, facts: Facts) -> list[str]:
    keys = (
        "type",
        "layers",
        "hidden_size",
        "attention_heads",
        "kv_heads",
        "head_size",
        "vocab_size",
    )
    lines = ["model:", *_lines({"id": hub_id} | {key: getattr(facts, key) for key in keys}, 2)]
    size = facts.gb or facts.counted_gb
    if size:
        rough = "" if facts.gb else " # Counted from the config; put in the real size."
        stored_as = _text(facts.format or "bf16")
        lines.append(f"  weights: {{format: {stored_as}, gb: {float(f'{size:.3g}'):g}}}{rough}")
    return lines


def starter_recipe(
    name: str, model: str, hub_id: str | None, facts: Facts, family: Family, node: NodeSize
) -> str:
    tensor, pipeline = parallel_sizes(facts, node)
    gpus = tensor * pipeline
    nodes = math.ceil(gpus / node.gpus)
    without_states = "hf" if family.eagle3_in_vllm is False else None
    variables: dict[str, object] = {
        "hf_model": model,
        "engine": "vllm",
        "dump_engine": without_states,
        "bench_engine": without_states,
        "nodes": nodes,
        "gpus_per_node": math.ceil(gpus / nodes),
        "tensor_parallel": tensor,
        "container": VLLM_IMAGE,
        "array": "0-3",
        "num_samples": 50000,
    }
    lines = [
        f"# Sized for nodes of {node.gpus} GPUs with {node.gpu_gb:g} GB each.",
        "extends: eagle3",
    ]
    lines += [f"job_name: {_text(f'{name}_EAGLE3')}", *_model_block(hub_id, facts)]
    lines += ["pipeline:", "  global_vars:", *_lines(variables, 4)]
    lines.append("    # data: your-prompts.jsonl")
    if family.remote_code:
        lines.append(
            "    trust_remote_code: true # It loads only with its own code. Read that first."
        )
    elif facts.ships_code and family.remote_code is None:
        lines.append("    # trust_remote_code: true # If transformers has no class for it.")
    if facts.has_chat_template is False and not family.tokenizer_mode:
        lines.append("    # chat_template: template.jinja # The checkpoint has none.")
    flags = {
        "tokenizer-mode": family.tokenizer_mode,
        "pipeline-parallel-size": pipeline if pipeline > 1 else None,
    }
    if any(flags.values()):
        lines += ["  engine_args:", *_lines(dict(flags), 4)]
    return "\n".join(lines) + "\n"
