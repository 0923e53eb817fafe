"""Decode a batch, plainly or speculatively. Plain decoding is the case of no proposals."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import cast

import torch
from torch import Tensor

from ...errors import StepError
from ...formats.results import Tree
from ...speculation import BranchingProposer, Verified
from ..protocol import Answer, Request, Sampling, Speculation, Ticket, logits_not_finite
from .batches import alike, padded
from .cache import CachedTarget, Fed
from .media import media_inputs
from .runner import Capture, ModelRunner
from .sampling import NOT_FINITE, pick
from .tree import Proposal, grow


@dataclass
class _Sequence:
    request: Request
    sampling: Sampling
    answer: Answer = field(default_factory=Answer)
    proposal: Proposal = field(default_factory=Proposal)
    finished: bool = False

    @property
    def tokens_left(self) -> int:
        return self.request.max_tokens - len(self.answer.tokens)

    def accept(self, picked: list[int]) -> int:
        """Take the target's tokens up to the first that was not proposed. Gives their number."""
        first = not self.answer.tokens
        gain = 0
        for token, proposed in zip(picked, [*self.proposal.chain, None], strict=False):
            if token == NOT_FINITE:
                raise logits_not_finite(f"at token {len(self.answer.tokens) + 1} of an answer")
            self.answer.tokens.append(token)
            gain += 1
            self.finished = token in self.sampling.stop_ids or self.tokens_left == 0
            if self.finished or token != proposed:
                break
        if not first:
            self.answer.gains.append(gain)
        return gain


class BatchDecoder:
    def __init__(
        self,
        network: ModelRunner,
        requests: Sequence[Request],
        sampling: Sampling,
        speculation: Speculation | None,
    ) -> None:
        self._network = network
        self._length, self._proposer, capture = 0, None, Capture()
        self._tree = speculation.tree if speculation else Tree()
        if self._tree.top_k > 1 and not network.verifies_trees:
            raise StepError(
                "unsupported-model",
                "on transformers, a draft tree needs full attention in every layer, with sdpa or "
                "eager: leave out --eagle-topk",
            )
        if speculation and speculation.proposer:
            self._length, self._proposer = speculation.length, speculation.proposer()
            capture = Capture(self._proposer.layers, self._proposer.reads_final)
        self._target = CachedTarget(network, len(requests), capture)
        self._live = [_Sequence(request, request.sampling or sampling) for request in requests]
        self._began = time.perf_counter()

    @property
    def under_way(self) -> list[Answer]:
        return [sequence.answer for sequence in self._live]

    @torch.inference_mode()
    def absorb(self, other: "BatchDecoder") -> "BatchDecoder":
        """Go on with its rows too. Both are past their prefill, and neither speculates."""
        if other._live:
            fed = (len(s.request.prompt) + len(s.answer.tokens) - 1 for s in self._live)
            self._target.absorb(other._target, own_columns=max(fed))
            self._live += other._live
        return self

    def steps(self) -> Iterator[int]:
        """Decode to the end, and give the number of new tokens after each forward pass."""
        yield self.prefill()
        if self._proposer:
            self._target.prepare_roll_back(self._length)
        while self._live:
            yield self.step()

    @torch.inference_mode()
    def prefill(self) -> int:
        """Feed the prompts. Gives the number of new tokens."""
        rows = [sequence.request.prompt for sequence in self._live]
        tokens, real = padded(rows, self._network.device, left=True)
        shown = [sequence.request.media for sequence in self._live]
        media = media_inputs(self._network.model, rows, shown, left=True)
        fed = self._target.prefill(tokens, real, media)
        picked, gains = self._accept(self._pick(fed))
        if self._drafts_again():
            following = torch.cat([tokens[:, 1:], picked], dim=1)
            self._propose(fed, following, [tokens.shape[1]] * len(rows))
        self._drop_finished()
        return sum(gains)

    @torch.inference_mode()
    def step(self) -> int:
        """Feed each row's last token and its proposal. Gives the number of new tokens."""
        rows = [each.answer.tokens[-1:] + each.proposal.tokens for each in self._live]
        tokens, real = padded(rows, self._network.device, left=False)
        width = tokens.shape[1]
        if any(each.proposal.leaves for each in self._live):
            depths = [each.proposal.depths(width) for each in self._live]
            fed = self._target.feed(tokens, real, width, depths=tokens.new_tensor(depths))
            picked = self._straighten(fed, self._pick(fed, depths))
        else:
            fed = self._target.feed(tokens, real, width)
            picked = self._pick(fed)
        picked, gains = self._accept(picked)
        if self._drafts_again():
            self._target.roll_back([width - gain for gain in gains])
            self._propose(fed, picked, gains)
        self._drop_finished()
        return sum(gains)

    def _pick(self, fed: Fed, depths: list[list[int]] | None = None) -> Tensor:
        """The target's token after each column, [batch, columns]."""
        live = self._live
        samplings, seeds = [s.sampling for s in live], [s.request.seed for s in live]
        return pick(fed.logits, samplings, seeds, [len(s.answer.tokens) for s in live], depths)

    def _straighten(self, fed: Fed, picked: Tensor) -> Tensor:
        """Where the target took a leaf, make that the end of the chain, as if it was drafted so."""
        for row, (sequence, tokens) in enumerate(zip(self._live, picked.tolist(), strict=True)):
            leaf = sequence.proposal.accepted_leaf(tokens)
            if leaf:
                depth, column = leaf
                self._target.move_column(fed, row, column, to=depth)
                picked[row, depth] = tokens[column]
                sequence.proposal = Proposal(tokens[:depth])
        return picked

    def _accept(self, picked: Tensor) -> tuple[Tensor, list[int]]:
        """The target's tokens [batch, places], and how many of them each answer took."""
        live = self._live
        gains = [sequence.accept(row) for sequence, row in zip(live, picked.tolist(), strict=True)]
        seconds = time.perf_counter() - self._began
        for sequence in live:
            sequence.answer.first_token_seconds = sequence.answer.first_token_seconds or seconds
            sequence.answer.seconds = seconds
        # A place that no answer reached may hold the marker, and a draft would embed it.
        return picked.clamp(min=0).to(self._network.device), gains

    def _drafts_again(self) -> bool:
        return self._proposer is not None and not all(each.finished for each in self._live)

    def _propose(self, fed: Fed, following: Tensor, ends: list[int]) -> None:
        """`ends` counts the columns of `fed` that each row keeps."""
        assert self._proposer
        began, new, device = time.perf_counter(), max(ends), following.device
        target_positions = fed.target_positions
        if target_positions is not None:
            target_positions = target_positions[:, :new]
        verified = Verified(
            states={name: state[:, :new].to(device) for name, state in fed.states.items()},
            following=following[:, :new],
            positions=fed.positions[:, :new],
            mask=self._target.mask,
            last=torch.tensor([end - 1 for end in ends], device=device),
            tokens=[sequence.request.prompt + sequence.answer.tokens for sequence in self._live],
            target_positions=target_positions,
        )
        top_k, length = self._tree.top_k, self._length
        if top_k > 1:
            steps = cast(BranchingProposer, self._proposer).candidates(verified, top_k)
            proposals = grow(steps, len(ends), length, self._tree.drafted(length))
        else:
            proposals = [Proposal(chain) for chain in self._proposer.propose(verified, length)]
        seconds = time.perf_counter() - began
        for sequence, proposal in zip(self._live, proposals, strict=True):
            if not sequence.finished:
                sequence.answer.drafting_seconds += seconds
            sequence.proposal = proposal.up_to(max(sequence.tokens_left - 1, 0))

    def _drop_finished(self) -> None:
        """The last rows fill the holes, so that the others stay where they are."""
        going = [row for row, sequence in enumerate(self._live) if not sequence.finished]
        last = reversed(going)
        rows = [next(last) if self._live[row].finished else row for row in range(len(going))]
        if rows and len(rows) < len(self._live):
            self._target.keep(rows)
            if self._proposer:
                self._proposer.keep(torch.tensor(rows, device=self._network.device))
        self._live = [self._live[row] for row in rows]


_PREFILL_TOKENS = 4096
# Each refill costs a forward pass, so it waits until this share of the rows is free.
_FREE_SHARE = 1 / 16


def refilling(
    network: ModelRunner,
    take: Callable[[int | None], list[tuple[Ticket, Request]]],
    sampling: Sampling,
    concurrency: int,
    on_tokens: Callable[[int], None],
) -> Iterator[tuple[Ticket, Answer]]:
    batch: BatchDecoder | None = None
    flying: list[tuple[Ticket, Answer]] = []
    while True:
        free = concurrency - len(flying)
        taken = []
        if free >= max(concurrency * _FREE_SHARE, 1):
            taken = take(free)
        if not (taken or flying):
            return
        for numbers in alike([request.prompt for _, request in taken], _PREFILL_TOKENS):
            new = BatchDecoder(network, [taken[n][1] for n in numbers], sampling, None)
            flying += zip((taken[n][0] for n in numbers), new.under_way, strict=True)
            on_tokens(new.prefill())
            if batch and batch.under_way:
                batch = batch.absorb(new)
            else:
                batch = new
        assert batch
        if batch.under_way:
            on_tokens(batch.step())
        going = set(map(id, batch.under_way))
        yield from (pair for pair in flying if id(pair[1]) not in going)
        flying = [pair for pair in flying if id(pair[1]) in going]
