"""TensorRT-LLM for the query and the dump. `trtllm-llmapi-launch` spreads it over a job's ranks."""

from typing import Any

from ..flags import Flags
from ..launch import Launch
from ..processes.program import TRTLLM
from ..processes.server import Command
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


def decoding(launch: Launch) -> ServedDecoder:
    ours = {
        "tp_size": launch.tensor_parallel,
        "ep_size": launch.expert_parallel if launch.expert_parallel > 1 else None,
        "trust_remote_code": launch.target.trust_remote_code,
    }
    defaults = Flags.of({"max_seq_len": launch.length})
    flags = defaults | launch.flags.without(PLACEMENT) | Flags.of(ours)
    command = Command(
        TRTLLM, [launch.target.pinned_name(), *flags.words], {"TRTLLM_NO_USAGE_STATS": "1"}
    )
    return ServedDecoder(
        launch,
        Dialect("/v1/completions", _body, read_completion),
        lambda _: serving(launch, [command]),
        ranks=launch.tensor_parallel,
    )
