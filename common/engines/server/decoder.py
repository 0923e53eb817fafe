"""Decode on a server, and keep it full. Another way to draft restarts the server."""

import math
import re
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Generic

from aiohttp import ClientResponse

from ...notices import warn
from ..concurrency import DEFAULT_CONCURRENCY
from ..launch import Launch
from ..protocol import Answer, Request, Sampling, Speculation, Ticket, logits_not_finite
from .client import RequestRefusedError, UnansweredError, events, whole
from .connection import Connection
from .identity import Served, identify, require_effect
from .replies import Dialect, Reply, gains_of

_TOO_LONG = re.compile(
    r"context (length|window|size)|too long|longer than|max_(model|seq|input)_len|max_num_tokens",
    re.IGNORECASE,
)
# What vLLM puts in the place of a log-probability that JSON cannot hold.
_NO_SCORE = -9999.0
_SUSPECT_RUN = 8


@dataclass(frozen=True)
class _Asked(Generic[Ticket]):
    """A request that is under way."""

    ticket: Ticket
    request: Request
    dialects: list[Dialect]
    """The one that it was sent in, and then those to try if the server refuses that."""
    refusal: str = ""
    """The server's words on the last one that was tried."""


class ServedDecoder(ExitStack):
    device = "cpu"
    speculates_in_batches = True
    _connection: Connection
    _served: Served

    def __init__(
        self,
        launch: Launch,
        dialect: Dialect,
        connect: Callable[[Speculation | None], AbstractContextManager[Connection]],
        *,
        ranks: int = 1,
        capacity: int = DEFAULT_CONCURRENCY,
        remembering: Sequence[str] = (),
    ) -> None:
        """`remembering` names the methods that draft from the answers to earlier requests."""
        super().__init__()
        self._launch, self._dialect, self._connect = launch, dialect, connect
        self._remembering = remembering
        self.hardware, self.dtype = launch.hardware(ranks), launch.dtype
        self.capacity, self.max_length = capacity, launch.length
        self._prepared: list[Speculation | None] = []
        self._streamed = 0
        self._warned: set[str] = set()

    def prepare(self, speculation: Speculation | None, afresh: bool = False) -> bool:
        remembers = speculation is not None and speculation.method in self._remembering
        if self._prepared == [speculation] and not (afresh and remembers):
            return False
        self.close()
        self._connection = self.enter_context(self._connect(speculation))
        self._served = identify(self._connection, self._launch)
        require_effect(self._served, self._launch, self._scores)
        self.max_length = min(self._launch.length, self._served.max_length or self._launch.length)
        self._prepared = [speculation]
        return True

    def stream(
        self,
        take: Callable[[int | None], list[tuple[Ticket, Request]]],
        sampling: Sampling,
        concurrency: int,
        on_tokens: Callable[[int], None],
    ) -> Iterator[tuple[Ticket, Answer]]:
        flying: dict[Future[tuple[Reply, Answer]], _Asked[Ticket]] = {}
        reported = self._streamed

        def report() -> None:
            nonlocal reported
            new = self._streamed - reported
            if new:
                reported += new
                on_tokens(new)

        def send(asked: _Asked[Ticket]) -> None:
            request, dialect = asked.request, asked.dialects[0]
            body = dialect.body(request, request.sampling or sampling, self._served.name)
            read = partial(self._read, dialect, time.perf_counter())
            flying[self._connection.client.send(dialect.path, body, read)] = asked

        def fill() -> None:
            for ticket, request in take(concurrency - len(flying)):
                send(_Asked(ticket, request, self._dialects_for(request)))

        fill()
        while flying:
            for future in self._connection.finished(flying, report):
                asked, error = flying.pop(future), future.exception()
                # A server finds some faults of a schema only once it has begun to answer.
                if asked.dialects[1:] and isinstance(error, RequestRefusedError | UnansweredError):
                    send(replace(asked, dialects=asked.dialects[1:], refusal=str(error)))
                    continue
                answer = self._answer(future, asked.request.sampling or sampling)
                answer.honoured = asked.dialects[0].honours
                self._check_logits(asked.request, answer)
                if asked.refusal and not answer.refusal:
                    self._warn_of_refusal(asked.request, answer, asked.refusal)
                yield asked.ticket, answer
            fill()

    def _dialects_for(self, request: Request) -> list[Dialect]:
        """The ways to send a request, best first. The last leaves out any constraints."""
        plain = self._dialect
        if request.media and plain.for_media:
            plain = plain.for_media
        # Someone else's server may drop the fields that it does not know, without a word.
        is_known = self._connection.process or self._served.is_vllm
        if request.constraints and self._dialect.constrained and is_known:
            return [*self._dialect.constrained(request), plain]
        return [plain]

    def _warn_of_refusal(self, request: Request, answer: Answer, refusal: str) -> None:
        assert request.constraints
        for name in sorted(request.constraints.settings.keys() - answer.honoured - self._warned):
            self._warned.add(name)
            warn(
                f"{self._connection.name} refuses a request's {name} ({refusal}). Such requests "
                "are answered without it, and counted."
            )

    async def _read(
        self, dialect: Dialect, sent: float, response: ClientResponse
    ) -> tuple[Reply, Answer]:
        reply, timed = Reply(), Answer()

        def add(event: dict[str, Any]) -> None:
            before = len(reply.tokens)
            dialect.read(event, reply)
            self._streamed += len(reply.tokens) - before or int(not reply.tokens)
            timed.seconds = time.perf_counter() - sent
            timed.first_token_seconds = timed.first_token_seconds or timed.seconds

        if dialect.is_streamed:
            async for event in events(response):
                add(event)
        else:
            add(await whole(response))
        if reply.ending not in ("stop", "length"):
            raise UnansweredError(f"an answer broke off: {reply.ending or 'the stream ended'}")
        return reply, timed

    def _answer(self, future: Future[tuple[Reply, Answer]], sampling: Sampling) -> Answer:
        with self._connection.explaining_refusals():
            try:
                reply, answer = self._connection.result(future)
            except RequestRefusedError as error:
                if error.status == 413 or _TOO_LONG.search(str(error)):
                    return Answer(refusal=f"{self._connection.name} refuses it: {error}")
                raise
        tokenizer = self._launch.target.tokenizer
        answer.retokenised = not reply.tokens and bool(reply.text)
        answer.tokens = reply.tokens or tokenizer.encode(reply.text, add_special_tokens=False)
        # Some servers trim the stop token, and the draft must learn where answers end.
        if reply.ending == "stop" and not sampling.stop_ids.intersection(answer.tokens[-1:]):
            if reply.stop_token is not None:
                named = reply.stop_token
            else:
                named = tokenizer.eos_token_id
            answer.tokens += [named if named is not None else min(sampling.stop_ids)]
        answer.prompt = reply.prompt
        answer.gains = gains_of(reply.accepted, len(answer.tokens))
        answer.refusal = "" if answer.tokens else f"{self._connection.name} had no room to answer"
        return answer

    def _check_logits(self, request: Request, answer: Answer) -> None:
        """A server reports no NaN. It picks token 0 from then on, which is often `!`."""
        ending = answer.tokens[-_SUSPECT_RUN:]
        if len(ending) < 2 or any(ending):
            return
        scores = self.next_token_scores(
            replace(request, prompt=request.prompt + answer.tokens[:-1])
        )
        if not scores and len(ending) == _SUSPECT_RUN:
            raise logits_not_finite(f"on {self._connection.name}, which only repeats token 0")
        if scores and max(scores.values()) <= _NO_SCORE:
            raise logits_not_finite(f"on {self._connection.name}")

    def next_token_scores(self, request: Request) -> dict[int, float]:
        if request.media:
            return {}
        return self._scores(request.prompt, self._served.name)

    def _scores(self, prompt: list[int], model: str) -> dict[int, float]:
        scoring = self._dialect.scoring
        if scoring is None:
            return {}
        body = scoring.body(prompt, model)
        future = self._connection.client.send(self._dialect.path, body, whole, retry=False)
        self._connection.finished([future])
        try:
            scores = scoring.read(future.result())
        # Servers of one API differ most in how they give log-probabilities, if they do.
        except (RequestRefusedError, UnansweredError, LookupError, TypeError, ValueError):
            return {}
        return {token: _NO_SCORE if math.isnan(s) else s for token, s in scores.items()}

    def encode_chat(self, request: dict[str, Any]) -> list[int]:
        return self._served.encode_chat(request)
