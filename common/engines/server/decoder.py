"""Decode on a server, and keep it full. Another way to draft restarts the server."""

import math
import re
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

from aiohttp import ClientResponse

from ..concurrency import DEFAULT_CONCURRENCY
from ..launch import Launch
from ..protocol import Answer, Request, Sampling, Speculation, Ticket, logits_not_finite
from .client import RequestRefusedError, UnansweredError, events, whole
from .connection import Connection
from .identity import Served, identify
from .replies import Dialect, Reply, gains_of

_TOO_LONG = re.compile(
    r"context (length|window|size)|too long|longer than|max_(model|seq|input)_len|max_num_tokens",
    re.IGNORECASE,
)
# What vLLM puts in the place of a log-probability that JSON cannot hold.
_NO_SCORE = -9999.0
_SUSPECT_RUN = 8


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

    def prepare(self, speculation: Speculation | None, afresh: bool = False) -> bool:
        remembers = speculation is not None and speculation.method in self._remembering
        if self._prepared == [speculation] and not (afresh and remembers):
            return False
        self.close()
        self._connection = self.enter_context(self._connect(speculation))
        self._served = identify(self._connection, self._launch)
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
        flying: dict[Future[tuple[Reply, Answer]], tuple[Ticket, Request]] = {}
        reported = self._streamed

        def report() -> None:
            nonlocal reported
            new = self._streamed - reported
            if new:
                reported += new
                on_tokens(new)

        def fill() -> None:
            for ticket, request in take(concurrency - len(flying)):
                own = request.sampling or sampling
                dialect = (request.media and self._dialect.for_media) or self._dialect
                body = dialect.body(request, own, self._served.name)
                read = partial(self._read, dialect, time.perf_counter())
                flying[self._connection.client.send(dialect.path, body, read)] = ticket, request

        fill()
        while flying:
            for future in self._connection.finished(flying, report):
                ticket, request = flying.pop(future)
                answer = self._answer(future, request.sampling or sampling)
                self._check_logits(request, answer)
                yield ticket, answer
            fill()

    async def _read(
        self, dialect: Dialect, sent: float, response: ClientResponse
    ) -> tuple[Reply, Answer]:
        reply, timed = Reply(), Answer()
        async for event in events(response):
            before = len(reply.tokens)
            dialect.read(event, reply)
            self._streamed += len(reply.tokens) - before or int(not reply.tokens)
            timed.seconds = time.perf_counter() - sent
            timed.first_token_seconds = timed.first_token_seconds or timed.seconds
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
        scoring = self._dialect.scoring
        if scoring is None or request.media:
            return {}
        body = scoring.body(request.prompt, self._served.name)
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
