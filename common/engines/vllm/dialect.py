"""vLLM's completions. Other servers of that API ignore the fields that they do not know."""

from functools import partial
from typing import Any

from ..protocol import REFERENCE_TOKENS, Request, Sampling
from ..server.replies import Dialect, Reply, Scoring, completion_body, read_completion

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


def _scoring_body(prompt: list[int], model: str) -> dict[str, Any]:
    scored = {"logprobs": REFERENCE_TOKENS, "return_tokens_as_token_ids": True}
    return {"model": model, "prompt": prompt, "max_tokens": 1, "temperature": 0} | scored


def _read_scores(answer: Any) -> dict[int, float]:
    [best] = answer["choices"][0]["logprobs"]["top_logprobs"]
    return {int(token.removeprefix("token_id:")): float(score) for token, score in best.items()}


def dialect(timed: bool) -> Dialect:
    chat = Dialect("/v1/chat/completions", partial(_chat_body, timed=timed), _read_chat)
    scoring = Scoring(_scoring_body, _read_scores)
    return Dialect("/v1/completions", partial(_body, timed=timed), _read, chat, scoring)
