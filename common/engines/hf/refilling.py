"""Plain decoding in a batch that stays full: new requests take the rows of finished ones."""

from collections.abc import Callable, Iterator

from ..protocol import Answer, Request, Sampling, Ticket
from .batches import alike
from .decoding import BatchDecoder
from .network import Network

_PREFILL_TOKENS = 4096
# Each refill costs a forward pass, so it waits until this share of the rows is free.
_FREE_SHARE = 1 / 16


def refilling(
    network: Network,
    take: Callable[[int | None], list[tuple[Ticket, Request]]],
    sampling: Sampling,
    concurrency: int,
    on_tokens: Callable[[int], None],
) -> Iterator[tuple[Ticket, Answer]]:
    batch: BatchDecoder | None = None
    flying: list[tuple[Ticket, Answer]] = []
    while True:
        free = concurrency - len(flying)
        taken = take(free) if free >= max(concurrency * _FREE_SHARE, 1) else []
        if not (taken or flying):
            return
        for numbers in alike([request.prompt for _, request in taken], _PREFILL_TOKENS):
            new = BatchDecoder(network, [taken[n][1] for n in numbers], sampling, None)
            flying += zip((taken[n][0] for n in numbers), new.under_way, strict=True)
            on_tokens(new.prefill())
            batch = batch.absorb(new) if batch and batch.under_way else new
        assert batch
        if batch.under_way:
            on_tokens(batch.step())
        going = set(map(id, batch.under_way))
        yield from (pair for pair in flying if id(pair[1]) not in going)
        flying = [pair for pair in flying if id(pair[1]) in going]
