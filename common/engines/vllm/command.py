"""The `vllm serve` of each node."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import AbstractContextManager, suppress
from pathlib import Path

import torch

from ...credentials import server_key
from ...errors import StepError
from ...targets.families import FAMILIES
from ..adapters import vllm_adapter_flags
from ..concurrency import max_num_seqs
from ..flags import Flags
from ..launch import Launch
from ..processes.program import VLLM
from ..processes.server import KEY_CHECK, LOOPBACK, Command, free_port
from ..protocol import Speculation
from ..server.connection import Connection, serving
from ..server_options import PLACEMENT, VllmOptions
from .hint import SECRETS, SPECULATION
from .model_class import StateFault, state_fault

# As drafts/ngram.py looks, so that the baseline is the same on every engine.
_LOOKUP = {"prompt_lookup_min": 1, "prompt_lookup_max": 4}
# With replicas, vLLM gives its engines only ten minutes to load. The job has a limit of its own.
_READY_SECONDS = 24 * 3600
_HAS_SUFFIX = (
    "import importlib.util as u, os, sys;"
    "built_in = os.path.dirname(u.find_spec('vllm').origin) + '/v1/worker/gpu/spec_decode/suffix';"
    "sys.exit(not (u.find_spec('arctic_inference') or os.path.isdir(built_in)))"
)


def ranks_of(launch: Launch) -> int:
    options = launch.flags.typed(VllmOptions)
    return launch.tensor_parallel * options.pipeline_parallel_size * options.data_parallel_size


def state_fault_of(launch: Launch) -> StateFault | None:
    """What is wrong with the states of the class that vLLM picks for the target on this node."""
    if not torch.cuda.is_available():
        return None
    # vLLM goes by the architecture, which a converted checkpoint may keep under another type.
    architectures = launch.target.config.architectures or ()
    for family in FAMILIES.values():
        if not family.vllm_class_overrides.keys().isdisjoint(architectures):
            return state_fault(family, launch.flags)
    return None


def has_suffix_decoding() -> bool:
    """Asks vLLM's own Python. Newer releases have it built in; older ones need a package."""
    beside = VLLM.path and shutil.which("python3", path=Path(VLLM.path).resolve().parent)
    asked = subprocess.run(
        [beside or sys.executable, "-P", "-c", _HAS_SUFFIX], capture_output=True, check=False
    )
    return asked.returncode == 0


def _recipes_own(flags: Flags) -> dict[str, object]:
    """The recipe's own `--speculative-config`, with keys such as `draft_tensor_parallel_size`."""
    with suppress(ValueError):
        given = json.loads(flags.value("speculative_config") or "{}")
        if isinstance(given, dict):
            return given
    raise StepError("bad-argument", "give --speculative-config as one JSON object")


def speculation_flags(flags: Flags, speculation: Speculation | None) -> Flags:
    """`flags`, with this way to draft in place of their own."""
    plain = flags.without((*SPECULATION, "per_request_spec_decode_metrics"))
    if speculation is None:
        return plain
    config: dict[str, object] = {}
    if speculation.method == "ngram":
        config = dict(_LOOKUP)
    if speculation.folder and not speculation.is_whole_model:
        config = _recipes_own(flags) | {"model": speculation.folder}
    chosen = {"method": speculation.method, "num_speculative_tokens": speculation.length}
    return plain | Flags.of(
        {"speculative-config": config | chosen, "per-request-spec-decode-metrics": "detailed"}
    )


def _defaults(launch: Launch) -> Flags:
    return Flags.of(
        {
            # A model's full context may need more KV cache than the GPUs have left.
            "max-model-len": launch.length,
            "max-num-seqs": max_num_seqs(launch.flags, launch.concurrency),
            "revision": launch.target.revision,
            # Else the checkpoint's own penalties and limits would apply, unasked.
            "generation-config": "vllm",
            "disable-uvicorn-access-log": True,
            "enable-expert-parallel": launch.expert_parallel > 1,
            "no-enable-prefix-caching": launch.measures,
            **launch.target.shape.family.vllm_flags,
        }
    )


def _node_flags(launch: Launch, nodes: int) -> list[Flags]:
    if nodes == 1:
        return [Flags()]
    meeting = {
        "distributed-executor-backend": "mp",
        "nnodes": nodes,
        "master-addr": launch.workers.head,
        "master-port": free_port(),
    }
    return [Flags.of(meeting | {"node-rank": n, "headless": n > 0}) for n in range(nodes)]


def _host_address(launch: Launch, node: int, nodes: int) -> dict[str, str]:
    """The address of a node's message queues.

    vLLM would take that of the default route, and 0.0.0.0 on a node that has none.
    """
    if nodes > 1:
        return {"VLLM_HOST_IP": launch.workers.addresses[node]}
    # Ray knows the node by an address of its own choice.
    if launch.flags.value("distributed_executor_backend") == "ray":
        return {}
    return {"VLLM_HOST_IP": LOOPBACK}


def api_key(flags: Flags) -> str:
    return flags.value("api_key") or os.environ.get("VLLM_API_KEY") or server_key()


def serve(
    launch: Launch, flags: Flags, environment: dict[str, str] | None = None, folder: str = ""
) -> AbstractContextManager[Connection]:
    """Start the server on its nodes. `folder` is removed if the step is killed."""
    launch.require_adapter_support("vllm")
    nodes, target = launch.nodes_for(ranks_of(launch)), launch.target
    ours: dict[str, object] = {
        "tensor-parallel-size": launch.tensor_parallel,
        "trust-remote-code": target.trust_remote_code,
    }
    if "tool_call_parser" in flags.names:
        # It renders the requests that force a tool call.
        ours["chat-template"] = launch.chat_template
    common = _defaults(launch) | flags.without([*PLACEMENT, *SECRETS]) | Flags.of(ours)
    common |= launch.media or Flags()
    if target.lora:
        common = vllm_adapter_flags(target.lora.name, str(target.lora.folder), target.lora) | common
    variables = {
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_ENGINE_READY_TIMEOUT_S": str(_READY_SECONDS),
        **(environment or {}),
    }
    commands = []
    for node, own in enumerate(_node_flags(launch, nodes)):
        words = ["serve", target.name, *(common | own).words, *KEY_CHECK]
        address = _host_address(launch, node, nodes)
        commands.append(Command(VLLM, words, variables | address, folder, launch.devices))
    return serving(launch, commands, api_key(flags))
