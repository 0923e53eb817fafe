"""TensorRT-LLM for the query and the dump. `trtllm-llmapi-launch` spreads it over a job's ranks."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ...credentials import server_key
from ...notices import warn
from ..flags import Flags
from ..launch import Launch
from ..processes.program import TRTLLM
from ..processes.server import KEY_CHECK, Command
from ..protocol import Request, Sampling
from ..server.connection import serving
from ..server.decoder import ServedDecoder
from ..server.replies import Dialect, completion_body, read_completion
from ..server_options import PLACEMENT
from .states import extracting

__all__ = ["decoding", "extracting"]


def _body(request: Request, sampling: Sampling, model: str) -> dict[str, Any]:
    """It gives token ids only in place of text, and refuses a field that it does not know."""
    return completion_body(request, sampling, model) | {"detokenize": False}


def _key_check() -> tuple[str, ...]:
    """TensorRT-LLM has no key of its own, and only its later releases take middleware."""
    package = find_spec("tensorrt_llm")
    for folder in (package and package.submodule_search_locations) or ():
        sources = Path(folder, "commands").rglob("*.py")
        if any(KEY_CHECK[0].encode() in source.read_bytes() for source in sources):
            return KEY_CHECK
    warn("this TensorRT-LLM cannot ask for a key, so other users of the node can use its server")
    return ()


def decoding(launch: Launch) -> ServedDecoder:
    launch.require_adapter_support("trtllm")
    ours = {
        "tp_size": launch.tensor_parallel,
        "ep_size": launch.expert_parallel if launch.expert_parallel > 1 else None,
        "trust_remote_code": launch.target.trust_remote_code,
    }
    defaults = Flags.of({"max_seq_len": launch.length})
    flags = defaults | launch.flags.without(PLACEMENT) | Flags.of(ours)
    command = Command(
        TRTLLM,
        [launch.target.pinned_name(), *flags.words, *_key_check()],
        {"TRTLLM_NO_USAGE_STATS": "1"},
    )
    return ServedDecoder(
        launch,
        Dialect("/v1/completions", _body, read_completion),
        lambda _: serving(launch, [command], server_key()),
        ranks=launch.tensor_parallel,
    )
