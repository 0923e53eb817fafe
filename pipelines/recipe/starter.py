"""A short recipe for a new model: its facts, and sizes that fit the cluster."""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass

from common.engines.concurrency import DEFAULT_CONCURRENCY
from common.targets.facts import Facts
from common.targets.families import Family, family_of
from common.targets.published import SHAPE

VLLM_IMAGE = "vllm/vllm-openai:v0.33.0"
# Of a GPU's memory. The rest is for the KV cache and activations.
_SHARE_FOR_WEIGHTS = 0.75
# The same, together with the recurrent states that vLLM needs to start.
_SHARE_WITH_STATES = 0.88


@dataclass(frozen=True)
class NodeSize:
    gpus: int
    gpu_gb: float


def parallel_sizes(facts: Facts, gpu_gb: float, least_gpus: int = 1) -> tuple[int, int]:
    """Tensor and pipeline sizes. Pipeline stages come in where the heads allow no more ranks."""
    weights = facts.gb or facts.counted_gb or 0
    gpus = max(weights / (gpu_gb * _SHARE_FOR_WEIGHTS), least_gpus)
    if facts.recurrent:
        states = DEFAULT_CONCURRENCY * facts.recurrent.block_gb
        gpus = max(gpus, (weights + states) / (gpu_gb * _SHARE_WITH_STATES))
    needed = math.ceil(min(gpus, 2**20))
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


def _model_block(hub_id: str | None, facts: Facts, confirmed_for: str | None) -> list[str]:
    shape = {key: getattr(facts, key) for key in SHAPE}
    lines = ["model:", *_lines({"id": hub_id, **shape, "confirmed_for": confirmed_for}, 2)]
    size, state = facts.gb or facts.counted_gb, facts.recurrent
    if size:
        stored_as, rounded = _text(facts.format or "bf16"), float(f"{size:.3g}")
        line = f"  weights: {{format: {stored_as}, gb: {rounded:g}}}"
        if not facts.gb:
            line += " # Counted from the config; put in the real size."
        lines.append(line)
    if state and state.mb:
        layers = f"layers: {state.layers}, attention_layers: {state.attention_layers}"
        lines.append(f"  recurrent: {{{layers}, mb: {state.mb:.3g}}}")
    return lines


def _engine_args(family: Family, pipeline: int) -> list[str]:
    lines = _lines({"tokenizer-mode": family.tokenizer_mode}, 4)
    if pipeline > 1:
        lines.append(f"    pipeline-parallel-size: {pipeline}")
    if family.vllm_class_overrides:
        lines.append("    model-class-overrides: # vLLM's own class gives wrong states on a GPU.")
        lines += _lines(dict(family.vllm_class_overrides), 6)
    if not lines:
        return []
    return ["  engine_args:", *lines]


def starter_recipe(
    name: str,
    model: str,
    hub_id: str | None,
    facts: Facts,
    node: NodeSize,
    is_doubted: bool,
    of_adapter: Mapping[str, str] | None = None,
) -> str:
    """The recipe's text. With `is_doubted`, the dry run would take its true block for a copy.

    `of_adapter` has the variables that a LoRA adapter brings.
    """
    family = family_of(facts.type, model)
    tensor, pipeline = parallel_sizes(facts, node.gpu_gb)
    gpus = tensor * pipeline
    nodes = math.ceil(gpus / node.gpus)
    states_engine = confirmed_for = None
    if family.eagle3_in_vllm is False:
        states_engine = "hf"
    if is_doubted:
        confirmed_for = hub_id or model
    variables: dict[str, object] = {
        "hf_model": model,
        **(of_adapter or {}),
        "engine": "vllm",
        "dump_engine": states_engine,
        "bench_engine": states_engine,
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
        f"job_name: {_text(f'{name}_EAGLE3')}",
        *_model_block(hub_id, facts, confirmed_for),
        "pipeline:",
        "  global_vars:",
        *_lines(variables, 4),
        "    # data: your-prompts.jsonl",
    ]
    if family.remote_code:
        lines.append(
            "    trust_remote_code: true # It loads only with its own code. Read that first."
        )
    elif facts.ships_code and family.remote_code is None:
        lines.append("    # trust_remote_code: true # If transformers has no class for it.")
    if facts.has_chat_template is False and not (
        family.tokenizer_mode or "chat_template" in variables
    ):
        lines.append("    # chat_template: template.jinja # The checkpoint has none.")
    return "\n".join([*lines, *_engine_args(family, pipeline)]) + "\n"
