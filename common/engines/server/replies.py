"""How a server is asked for an answer, and how its events add up to one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..protocol import Request, Sampling


@dataclass
class Reply:
    """What a server has said so far about one request."""

    tokens: list[int] = field(default_factory=list)
    text: str = ""
    ending: str | None = None
    """`stop` or `length`. Anything else is a fault."""
    stop_token: int | None = None
    accepted: list[int] = field(default_factory=list)
    """The drafted tokens that were accepted, for each step that had any."""
    prompt: list[int] | None = None

    def end(self, ending: str, matched: object) -> None:
        self.ending = ending
        if ending == "tool_calls":
            self.ending = "stop"
        self.stop_token = matched if isinstance(matched, int) else None


@dataclass(frozen=True)
class Scoring:
    """How to ask a dialect's path for the log-probabilities of the token after a prompt."""

    body: Callable[[list[int], str], dict[str, Any]]
    """From the prompt, and the model's name on the server."""
    read: Callable[[Any], dict[int, float]]


@dataclass(frozen=True)
class Dialect:
    path: str
    body: Callable[[Request, Sampling, str], dict[str, Any]]
    """The last argument is the model's name on the server."""
    read: Callable[[dict[str, Any], Reply], None]
    for_media: "Dialect | None" = None
    scoring: Scoring | None = None
    constrained: "Callable[[Request], list[Dialect]] | None" = None
    """The ways to ask for an answer with constraints, best first. The server may refuse each."""
    honours: frozenset[str] = frozenset()
    """The names of the constraints that its body passes on."""
    is_streamed: bool = True
    """If not, the whole answer is its one event."""


def server_seed(request: Request) -> int:
    """In the range that every engine takes."""
    return request.seed % 2**31


def completion_body(request: Request, sampling: Sampling, model: str) -> dict[str, Any]:
    """For `/v1/completions`, with the additions that vLLM, SGLang and TensorRT-LLM share."""
    return {
        "model": model,
        "prompt": request.prompt,
        "max_tokens": request.max_tokens,
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        **({"top_k": sampling.top_k} if sampling.top_k else {}),
        **({"seed": server_seed(request)} if sampling.temperature else {}),
        "stop_token_ids": sorted(sampling.stop_ids),
        "stream": True,
    }


def read_completion(event: dict[str, Any], reply: Reply) -> None:
    for choice in event.get("choices") or ():
        reply.tokens += choice.get("token_ids") or ()
        reply.text += choice.get("text") or ""
        if choice.get("finish_reason"):
            reply.end(
                choice["finish_reason"], choice.get("stop_reason", choice.get("matched_stop"))
            )


def gains_of(accepted: Sequence[int], tokens: int) -> list[int]:
    """Tokens per step, as our own decoder counts them.

    Servers leave out the steps that had no draft, and count drafted tokens past an answer's end.
    """
    gains = [count + 1 for count in accepted]
    excess = sum(gains) - max(tokens - 1, 0)
    for at in reversed(range(len(gains))):
        cut = max(min(excess, gains[at] - 1), 0)
        gains[at], excess = gains[at] - cut, excess - cut
    if excess > 0:
        return gains[: len(gains) - excess]
    return gains + [1] * -excess
