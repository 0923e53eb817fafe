"""The speed-up over plain decoding, measured so that a shared machine cannot make one up.

Each round of a method is paired with plain decoding of the same prompts. In our own process that
ran seconds before. A server must restart between methods, so it decodes plainly before and after.
"""

import statistics
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

from ..formats.results import StepCost
from .intervals import Fraction, paired_interval, ratio
from .measurements import PLAINLY, Measured, Measurement, Round, Setting, Taken

LEAST_ROUNDS = 3
# A step of a method costs a fixed multiple of a plain step. A round that is further than this from
# the usual multiple was disturbed on one side only.
_MOST_SCATTER = 1.5
# Between the two plain runs of a server.
_MOST_DRIFT = 1.2


@dataclass(frozen=True)
class Speed:
    tokens_per_s: float
    speedup: float | None = None
    interval: list[float] | None = None
    withheld: str | None = None
    """Why there is no speed-up."""
    rounds_left_out: int = 0


@dataclass(frozen=True)
class _Pair:
    round: Round
    own: list[Measured]
    plain: list[Measured]
    closing: list[Measured]


def rate(prompts: Iterable[Measured]) -> float:
    return ratio([(each.tokens, each.seconds) for each in prompts])


def _step_seconds(prompts: Iterable[Measured]) -> float:
    """What a request waits for one step, after its prefill."""
    return ratio([(p.latency - sum(p.first_token_seconds), len(p.gains)) for p in prompts])


def _apart(one: float, other: float) -> float:
    return max(one / other, other / one)


def _pairs(taken: Taken, setting: Setting, concurrency: int) -> list[_Pair]:
    pairs = []
    for each, own in taken.items():
        if (each.setting, each.round.concurrency) != (setting, concurrency) or each.held_out:
            continue
        plain = taken.get(Measurement(PLAINLY, each.round))
        closing = taken.get(Measurement(PLAINLY, each.round, is_closing=True), [])
        if own and plain and not each.is_closing:
            pairs.append(_Pair(each.round, own, plain, closing))
    return pairs


def _undisturbed(pairs: Sequence[_Pair]) -> list[_Pair]:
    if any(pair.closing for pair in pairs):
        closed = [pair for pair in pairs if pair.closing]
        return [p for p in closed if _apart(rate(p.plain), rate(p.closing)) <= _MOST_DRIFT]
    costs = {}
    for pair in pairs:
        own, plain = _step_seconds(pair.own), _step_seconds(pair.plain)
        if own and plain:
            costs[pair.round] = own / plain
    if len(costs) < LEAST_ROUNDS:
        return list(pairs)
    usual = statistics.median(costs.values())
    return [pair for pair in pairs if _apart(costs.get(pair.round, usual), usual) <= _MOST_SCATTER]


def _units(pairs: Sequence[_Pair]) -> tuple[list[Fraction], list[Fraction]]:
    """Tokens and seconds of the method and of plain decoding, in units that vary independently.

    The prompts of a batch in our process share their steps, so there the unit is the round. Repeats
    of a round count as one, unless there would be too few.
    """
    has_many = len({pair.round.first for pair in pairs}) >= LEAST_ROUNDS
    sides: dict[Hashable, tuple[list[Measured], list[Measured]]] = defaultdict(lambda: ([], []))
    for pair in pairs:
        for side, prompts in enumerate((pair.own, pair.plain + pair.closing)):
            for each in prompts:
                unit: Hashable = pair.round
                if pair.closing:
                    unit = each.prompt
                elif has_many:
                    unit = pair.round.first
                sides[unit][side].append(each)

    def totals(prompts: list[Measured]) -> Fraction:
        return sum(each.tokens for each in prompts), sum(each.seconds for each in prompts)

    return [totals(own) for own, _ in sides.values()], [totals(p) for _, p in sides.values()]


def _drift(pairs: Sequence[_Pair]) -> tuple[float, float]:
    """Plain decoding's tokens a second, before and after the other methods."""
    before = rate(each for pair in pairs for each in pair.plain)
    return before, rate(each for pair in pairs for each in pair.closing) or before


def speed_of(taken: Taken, setting: Setting, concurrency: int, acceptance_length: float) -> Speed:
    every = _pairs(taken, setting, concurrency)
    pairs = [pair for pair in every if pair.round.is_full]
    if setting == PLAINLY:
        return Speed(rate(p for pair in pairs or every for p in pair.own + pair.closing), 1, [1, 1])
    raw = rate(each for pair in pairs or every for each in pair.own)
    if not pairs:
        return Speed(raw, withheld=f"there are too few prompts to decode {concurrency} at once")

    kept = _undisturbed(pairs)
    left_out = len(pairs) - len(kept)
    if left_out > len(kept):
        why = f"the machine's speed changed during {left_out} of {len(pairs)} rounds"
        if pairs[0].closing:
            rates = _drift([pair for pair in pairs if pair not in kept])
            why = "plain decoding gave {:.1f} tokens/s at first, and {:.1f} at the end".format(
                *rates
            )
        return Speed(raw, withheld=why, rounds_left_out=left_out)

    own, plain = _units(kept)
    speedup, interval = ratio(own) / ratio(plain), paired_interval(own, plain)
    if speedup > acceptance_length:
        why = "the timing gave more than the acceptance length allows, so it was disturbed"
        return Speed(ratio(own), withheld=why, rounds_left_out=left_out)
    if interval:
        drift = _apart(*_drift(kept))
        interval = [interval[0] / drift, min(interval[1] * drift, acceptance_length)]
    return Speed(ratio(own), speedup, interval, rounds_left_out=left_out)


def step_costs(taken: Taken, setting: Setting, concurrency: int) -> StepCost | None:
    """The cost of one step in plain steps, and the draft's part of it if that is known."""
    pairs = _undisturbed(_pairs(taken, setting, concurrency))
    own = [each for pair in pairs for each in pair.own]
    plain_step = _step_seconds(each for pair in pairs for each in pair.plain)
    if not plain_step:
        return None
    drafting = ratio([(each.drafting_seconds, len(each.gains)) for each in own])
    return StepCost(step=_step_seconds(own) / plain_step, drafting=drafting / plain_step or None)
