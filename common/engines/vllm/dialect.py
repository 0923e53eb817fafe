"""vLLM's completions. Other servers of that API ignore the fields that they do not know."""

from functools import partial
from typing import Any

from ..protocol import REFERENCE_TOKENS, Request, Sampling
from ..server.replies import Dialect, Reply, Scoring, completion_body, read_completion

# An event for each token would cost the server's front end more than the answer is worth.
_TOKENS_PER_EVENT = 64
_COMPLETIONS, _CHAT = "/v1/completions", "/v1/chat/completions"


def _body(request: Request, sampling: Sampling, model: str, timed: bool) -> dict[str, Any]:
    return completion_body(request, sampling, model) | {
        "return_token_ids": True,
        # The last event then holds the request's acceptance.
        "stream_options": {"include_usage": True},
        **({} if timed else {"stream_interval": _TOKENS_PER_EVENT}),
    }


def _read(event: dict[str, Any], reply: Reply) -> None:
    read_completion(event, reply)
    drafted = (event.get("metrics") or {}).get("speculative_decoding")
    if drafted:
        reply.accepted = drafted.get("per_step_accepted") or []


def _chat_body(request: Request, sampling: Sampling, model: str, timed: bool) -> dict[str, Any]:
    """Only the chat API takes media, so the server renders these prompts."""
    assert request.media
    body = _body(request, sampling, model, timed) | request.media.chat_request()
    del body["prompt"]
    return body


def _read_chat(event: dict[str, Any], reply: Reply) -> None:
    _read(event, reply)
    reply.prompt = event.get("prompt_token_ids") or reply.prompt
    for choice in event.get("choices") or ():
        reply.text += (choice.get("delta") or {}).get("content") or ""


def _format_body(request: Request, sampling: Sampling, model: str, timed: bool) -> dict[str, Any]:
    assert request.constraints
    wanted = {"response_format": request.constraints.settings["response_format"]}
    return _body(request, sampling, model, timed) | wanted


def _constrained_chat_body(
    request: Request, sampling: Sampling, model: str, timed: bool
) -> dict[str, Any]:
    assert request.constraints
    body = _body(request, sampling, model, timed)
    del body["prompt"]
    return {**body, **request.constraints.chat, **request.constraints.settings}


def _constrained(request: Request, timed: bool) -> list[Dialect]:
    """Only the chat API knows the grammar of a tool call, which its tool parser decides."""
    assert request.constraints
    names, ways = frozenset(request.constraints.settings), []
    if request.media or "tools" in request.constraints.chat:
        body = partial(_constrained_chat_body, timed=timed)
        ways.append(Dialect(_CHAT, body, _read_chat, honours=names))
    if "response_format" in names and not request.media:
        body = partial(_format_body, timed=timed)
        ways.append(Dialect(_COMPLETIONS, body, _read, honours=frozenset({"response_format"})))
    return ways


def _scoring_body(prompt: list[int], model: str) -> dict[str, Any]:
    scored = {"logprobs": REFERENCE_TOKENS, "return_tokens_as_token_ids": True}
    return {"model": model, "prompt": prompt, "max_tokens": 1, "temperature": 0} | scored


def _read_scores(answer: Any) -> dict[int, float]:
    [best] = answer["choices"][0]["logprobs"]["top_logprobs"]
    return {int(token.removeprefix("token_id:")): float(score) for token, score in best.items()}


def dialect(timed: bool) -> Dialect:
    chat = Dialect(_CHAT, partial(_chat_body, timed=timed), _read_chat)
    scoring = Scoring(_scoring_body, _read_scores)
    constrained = partial(_constrained, timed=timed)
    return Dialect(_COMPLETIONS, partial(_body, timed=timed), _read, chat, scoring, constrained)
