"""From each prompt's measurements to the figures of a method, and of the whole sweep."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from ...data.held_out import HeldOut, acceptance_length, gains
from .intervals import paired_interval, ratio, ratio_interval
from .measurements import PLAINLY, Measured, Taken, Way, prompts_of
from .speed import speed_of, step_costs

# A longer draft costs more under load, so it must win by more than timing noise.
_CLEAR_WIN = 1.02


def _accepted(steps: Sequence[int]) -> tuple[int, int]:
    """The drafted tokens that these steps accepted, and their number."""
    return sum(steps) - len(steps), len(steps)


def acceptance(prompts: Sequence[Measured], draft_length: int) -> dict[str, Any]:
    """The interval counts prompts, because the steps of one answer are far from independent."""
    totals = [_accepted(each.gains) for each in prompts]
    return {
        "acceptance_length": 1 + ratio(totals),
        "acceptance_length_ci95": [1 + end for end in ratio_interval(totals, draft_length)],
        "prompts": len(prompts),
    }


def _by_position(prompts: Sequence[Measured], draft_length: int) -> dict[str, Any]:
    positions = [
        [(sum(gain > position for gain in each.gains), len(each.gains)) for each in prompts]
        for position in range(1, draft_length + 1)
    ]
    return {
        "acceptance_by_position": [ratio(totals) for totals in positions],
        "acceptance_by_position_ci95": [ratio_interval(totals, 1.0) for totals in positions],
    }


def _milliseconds(seconds: list[float]) -> dict[str, float] | None:
    if not seconds:
        return None
    ordered = sorted(seconds)
    return {
        "median": 1000 * statistics.median(ordered),
        "p90": 1000 * ordered[len(ordered) * 9 // 10],
    }


def _sameness(prompts: Sequence[Measured]) -> dict[str, Any]:
    near = [each.identical_or_near_tie for each in prompts]
    return {
        "identical_to_target": sum(each.identical for each in prompts) / len(prompts),
        "identical_or_near_tie": None if None in near else near.count(True) / len(prompts),
    }


def method_figures(taken: Taken, way: Way, concurrency: int, positions: int = 0) -> dict[str, Any]:
    """`positions` is the draft length of the methods beside which plain decoding is listed."""
    prompts, length = prompts_of(taken, way, concurrency), way.draft_length
    accepted = acceptance(prompts, length)
    speed = speed_of(taken, way, concurrency, accepted["acceptance_length"])
    categories = sorted({name for each in prompts for name in each.categories}) if length else []
    return {
        **accepted,
        **_by_position(prompts, length or positions),
        "acceptance_by_category": {
            name: acceptance([each for each in prompts if name in each.categories], length)
            for name in categories
        },
        "tokens_per_s": speed.tokens_per_s,
        "speedup": speed.speedup,
        "speedup_ci95": speed.interval,
        "speedup_withheld": speed.withheld,
        "rounds_left_out": speed.rounds_left_out,
        "cost_in_plain_steps": step_costs(taken, way, concurrency),
        "time_to_first_token_ms": _milliseconds(
            [seconds for each in prompts for seconds in each.first_token_seconds]
        ),
        "time_per_token_ms": _milliseconds([s for each in prompts for s in each.token_seconds]),
        **_sameness(prompts),
        "tokens": sum(each.tokens for each in prompts),
        "steps": sum(len(each.gains) for each in prompts),
    }


def sweep(taken: Taken, first_length: int) -> list[dict[str, Any]]:
    """The figures at each concurrency and draft length, in the order of their measuring."""
    ways_at: dict[int, dict[Way, None]] = {}
    for each, prompts in taken.items():
        if prompts and not each.held_out:
            ways_at.setdefault(each.round.concurrency, {})[each.way] = None
    points: list[dict[str, Any]] = []
    for concurrency, ways in ways_at.items():
        lengths = dict.fromkeys(way.draft_length for way in ways if way != PLAINLY)
        if not (lengths or points):
            lengths = {first_length: None}
        for length in lengths:
            methods = {
                way.method: method_figures(taken, way, concurrency, length)
                for way in ways
                if way.draft_length in (0, length)
            }
            points.append({"draft_length": length, "concurrency": concurrency, "methods": methods})
    return points


def best_length(speedups: Mapping[int, float | None]) -> int:
    """The shortest draft length that no other clearly beats. With no speed-up known, the first."""
    known = {length: speedup for length, speedup in speedups.items() if speedup}
    if not known:
        return next(iter(speedups))
    return min(n for n, speedup in known.items() if speedup * _CLEAR_WIN >= max(known.values()))


def against_training(taken: Taken, samples: Sequence[HeldOut]) -> dict[str, Any] | None:
    """The engine's acceptance on text for which the trainer has counted its own."""
    for each, prompts in taken.items():
        if not (each.held_out and prompts):
            continue
        length, same = each.way.draft_length, [samples[prompt.prompt] for prompt in prompts]
        served = [_accepted(prompt.gains) for prompt in prompts]
        trained = [_accepted(list(gains(sample.accepted, length))) for sample in same]
        return acceptance(prompts, length) | {
            "in_training": acceptance_length(same, length),
            "accepted_in_training": sum(accepted for accepted, _ in trained),
            "share_delivered": ratio(served) / ratio(trained) if ratio(trained) else None,
            "share_delivered_ci95": paired_interval(served, trained),
        }
    return None
