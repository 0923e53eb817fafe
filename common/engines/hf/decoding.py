"""Decode one batch, plainly or speculatively. Plain decoding is the case of no proposals."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ...speculation import Verified
from ..protocol import Answer, Request, Sampling, Speculation
from .batches import padded
from .cache import CachedTarget
from .capture import capturing
from .media import media_inputs
from .sampling import pick


@dataclass
class _Sequence:
    request: Request
    sampling: Sampling
    answer: Answer = field(default_factory=Answer)
    proposal: list[int] = field(default_factory=list)
    finished: bool = False

    @property
    def room(self) -> int:
        return self.request.max_tokens - len(self.answer.tokens)

    def accept(self, picked: list[int]) -> int:
        """Take the target's tokens up to the first that was not proposed. Gives their number."""
        first = not self.answer.tokens
        gain = 0
        for token, proposed in zip(picked, [*self.proposal, None], strict=False):
            self.answer.tokens.append(token)
            gain += 1
            self.finished = token in self.sampling.stop_ids or self.room == 0
            if self.finished or token != proposed:
                break
        if not first:
            self.answer.gains.append(gain)
        return gain


class BatchDecoder:
    def __init__(
        self,
        model: Any,
        requests: Sequence[Request],
        sampling: Sampling,
        speculation: Speculation | None,
    ) -> None:
        self._model = model
        self._length = speculation.length if speculation else 0
        self._proposer = speculation.proposer() if speculation and speculation.proposer else None
        self._target = CachedTarget(model, len(requests))
        self._live = [_Sequence(request, request.sampling or sampling) for request in requests]
        self._began = time.perf_counter()

    @property
    def under_way(self) -> list[Answer]:
        return [sequence.answer for sequence in self._live]

    def absorb(self, other: "BatchDecoder") -> "BatchDecoder":
        """Go on with its rows too. Both are past their prefill, and neither speculates."""
        if other._live:
            fed = (len(s.request.prompt) + len(s.answer.tokens) - 1 for s in self._live)
            self._target.absorb(other._target, own_columns=max(fed))
            self._live += other._live
        return self

    def run(self, on_tokens: Callable[[int], None]) -> list[Answer]:
        answers = self.under_way
        read = (
            (self._proposer.layers, self._proposer.reads_final) if self._proposer else ((), False)
        )
        with capturing(self._model, *read) as states:
            on_tokens(self.step(states, prefill=True))
            if self._proposer:
                self._target.prepare_roll_back(self._length)
            while self._live:
                on_tokens(self.step(states, prefill=False))
        return answers

    def step(self, states: dict[str, Tensor], prefill: bool) -> int:
        """Gives the number of new tokens. `states` is what the forward pass captures."""
        live = self._live
        rows = [s.request.prompt if prefill else s.answer.tokens[-1:] + s.proposal for s in live]
        tokens, real = padded(rows, self._model.device, left=prefill)
        wanted = 1 if prefill else tokens.shape[1]
        shown = [sequence.request.media for sequence in live if prefill]
        media = media_inputs(self._model, rows, shown, left=True)
        logits, indices = self._target.feed(tokens, real, wanted, media)
        positions = (indices, self._target.positions)
        seeds, done = [s.request.seed for s in live], [len(s.answer.tokens) for s in live]
        picked = pick(logits, [s.sampling for s in live], seeds, done).to(tokens.device)
        gains = [sequence.accept(row) for sequence, row in zip(live, picked.tolist(), strict=True)]
        seconds = time.perf_counter() - self._began
        for answer in (sequence.answer for sequence in live):
            answer.first_token_seconds, answer.seconds = (
                answer.first_token_seconds or seconds,
                seconds,
            )
        if self._proposer and not all(sequence.finished for sequence in live):
            # A roll-back may run the target again, and capture anew.
            states = dict(states)
            if not prefill:
                self._target.roll_back([wanted - gain for gain in gains])
            following = torch.cat([tokens[:, 1:], picked], dim=1) if prefill else picked
            ends = [tokens.shape[1]] * len(live) if prefill else gains
            self._propose(states, following, positions, ends)
        self._drop_finished()
        return sum(gains)

    def _propose(
        self,
        states: dict[str, Tensor],
        following: Tensor,
        positions: tuple[Tensor, Tensor | None],
        ends: list[int],
    ) -> None:
        assert self._proposer
        new, device = max(ends), following.device
        verified = Verified(
            states={name: state[:, :new].to(device) for name, state in states.items()},
            following=following[:, :new],
            positions=positions[0][:, :new],
            mask=self._target.mask,
            last=torch.tensor(ends, device=device) - 1,
            tokens=[sequence.request.prompt + sequence.answer.tokens for sequence in self._live],
            target_positions=None if positions[1] is None else positions[1][:, :new],
        )
        proposals = self._proposer.propose(verified, self._length)
        for sequence, proposal in zip(self._live, proposals, strict=True):
            sequence.proposal = proposal[: max(sequence.room - 1, 0)]

    def _drop_finished(self) -> None:
        """The last rows fill the holes, so that the others stay where they are."""
        going = [row for row, sequence in enumerate(self._live) if not sequence.finished]
        last = reversed(going)
        rows = [next(last) if self._live[row].finished else row for row in range(len(going))]
        if rows and len(rows) < len(self._live):
            self._target.keep(rows)
            if self._proposer:
                self._proposer.keep(torch.tensor(rows, device=self._model.device))
        self._live = [self._live[row] for row in rows]
