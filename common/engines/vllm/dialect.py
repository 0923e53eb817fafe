"""vLLM's `/v1/completions`. Other servers of that API ignore the fields that they do not know."""

from functools import partial
from typing import Any

from ..protocol import Request, Sampling
from ..server.replies import Dialect, Reply, completion_body, read_completion

# An event for each token would cost the server's front end more than the answer is worth.
_TOKENS_PER_EVENT = 64


def _body(request: Request, sampling: Sampling, model: str, timed: bool) -> dict[str, Any]:
    return completion_body(request, sampling, model) | {
        "return_token_ids": True,
        # The last event then holds the request's acceptance.
        "stream_options": {"include_usage": True},
        **({} if timed else {"stream_interval": _TOKENS_PER_EVENT}),
    }


def _read(event: dict[str, Any], reply: Reply) -> None:
    read_completion(event, reply)
    if drafted := (event.get("metrics") or {}).get("speculative_decoding"):
        reply.accepted = drafted.get("per_step_accepted") or []


def dialect(timed: bool) -> Dialect:
    return Dialect("/v1/completions", partial(_body, timed=timed), _read)
