"""What a benchmark measures: each method at each draft length and concurrency, in parts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from .options import BenchOptions

PLAIN, BEFORE, DRAFT = "none", "before", "draft"
# The engine drains at the end of a part, so a part holds many times the requests at once.
_FILLS_IN_A_PART = 8


@dataclass(frozen=True)
class Measurement:
    """One part. Its prompts are `first` to `last`, of the benchmark's or of the held-out ones."""

    method: str
    draft_length: int
    concurrency: int
    first: int
    last: int
    held_out: bool = False


def _ways(options: BenchOptions, methods: Sequence[str]) -> Iterator[tuple[str, int]]:
    for method in methods:
        yield from ((method, n) for n in ([0] if method == PLAIN else options.draft_length))


def plan_measurements(
    options: BenchOptions, methods: Sequence[str], prompts: int, held_out: int, restarts: bool
) -> list[Measurement]:
    """Plain decoding comes first, because the others are held to its answers.

    Methods take turns on each part, so that a machine's moods hit them alike. An engine that
    `restarts` for each way to draft finishes one way before the next.
    """
    ways = list(_ways(options, methods))
    planned = [
        Measurement(*way, at_once, first, min(first + _FILLS_IN_A_PART * at_once, prompts))
        for at_once in options.concurrency
        for first in range(0, prompts, _FILLS_IN_A_PART * at_once)
        for way in ways
    ]
    if held_out:
        at_once = held_out if restarts else max(options.concurrency)
        planned.append(Measurement(DRAFT, options.draft_length[0], at_once, 0, held_out, True))
    if restarts:
        planned.sort(key=lambda each: ways.index((each.method, each.draft_length)))
    return planned
