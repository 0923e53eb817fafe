"""From each prompt's measurements to the figures of `results.json`."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ...errors import StepError

VERSION = 1
_RESAMPLES = 2000


@dataclass
class Measured:
    """One method on one prompt, over all its turns."""

    tokens: int = 0
    seconds: float = 0.0
    gains: list[int] = field(default_factory=list)
    identical: bool = True


def _acceptance_length(totals: Sequence[tuple[int, int]]) -> float:
    steps = sum(steps for _, steps in totals)
    return sum(gained for gained, _ in totals) / steps if steps else 1.0


def _interval(totals: Sequence[tuple[int, int]], draft_length: int) -> list[float]:
    """Resamples prompts, because the steps of one answer are far from independent."""
    if len(totals) < 2:
        return [1.0, draft_length + 1.0]
    draw = random.Random(0)
    means = sorted(
        _acceptance_length(draw.choices(totals, k=len(totals))) for _ in range(_RESAMPLES)
    )
    return [means[_RESAMPLES // 40], means[-1 - _RESAMPLES // 40]]


def _rate(prompts: Sequence[Measured]) -> float:
    return sum(prompt.tokens for prompt in prompts) / sum(prompt.seconds for prompt in prompts)


def method_figures(
    prompts: Sequence[Measured], plain: Sequence[Measured], draft_length: int
) -> dict[str, Any]:
    totals = [(sum(prompt.gains), len(prompt.gains)) for prompt in prompts]
    gains = [gain for prompt in prompts for gain in prompt.gains]
    return {
        "acceptance_length": _acceptance_length(totals),
        "acceptance_length_ci95": _interval(totals, 0 if prompts is plain else draft_length),
        "acceptance_by_position": [
            sum(gain > position for gain in gains) / max(len(gains), 1)
            for position in range(1, draft_length + 1)
        ],
        "tokens_per_s": _rate(prompts),
        "speedup": _rate(prompts) / _rate(plain),
        "identical_to_target": sum(prompt.identical for prompt in prompts) / len(prompts),
        "tokens": sum(prompt.tokens for prompt in prompts),
        "steps": len(gains),
    }


def enforce_gate(figures: dict[str, Any], least: float | None) -> None:
    low, high = figures["acceptance_length_ci95"]
    if least is not None and high < least:
        raise StepError(
            "acceptance-too-low",
            f"acceptance length is {figures['acceptance_length']:.2f} (95% interval {low:.2f} to "
            f"{high:.2f}), wholly below --min-acceptance-length {least}",
        )
