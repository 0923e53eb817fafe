"""From each prompt's measurements to a method's figures."""

import random
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ...engines.protocol import Answer
from ...errors import StepError

_RESAMPLES = 2000


@dataclass
class Measured:
    """One method on one prompt, over all its turns."""

    tokens: int = 0
    seconds: float = 0.0
    """The prompt's even share of its part's time."""
    gains: list[int] = field(default_factory=list)
    identical: bool = True
    prompt: int = 0
    category: str = ""
    first_token_seconds: list[float] = field(default_factory=list)
    token_seconds: list[float] = field(default_factory=list)
    answers: list[list[int]] = field(default_factory=list)
    """Kept for the plain answers that all others are held to."""
    media: str = ""
    latency: float = 0.0
    """From request to last token, over all its turns."""

    @property
    def categories(self) -> set[str]:
        """Prompts with media never count towards a category of text."""
        within = f"{self.media}: {self.category}" if self.media and self.category else self.category
        return {self.media, within} - {""}

    def add(self, answer: Answer) -> None:
        self.tokens += len(answer.tokens)
        self.gains += answer.gains
        self.latency += answer.seconds
        self.first_token_seconds.append(answer.first_token_seconds)
        if later := len(answer.tokens) - 1:
            self.token_seconds.append((answer.seconds - answer.first_token_seconds) / later)


def _ratio(totals: Sequence[tuple[float, float]]) -> float:
    return sum(count for count, _ in totals) / (sum(steps for _, steps in totals) or 1)


def _interval(totals: Sequence[tuple[float, float]], widest: float) -> list[float]:
    """Resamples prompts, because the steps of one answer are far from independent."""
    if len(totals) < 2:
        return [0.0, widest]
    draw = random.Random(0)
    means = sorted(_ratio(draw.choices(totals, k=len(totals))) for _ in range(_RESAMPLES))
    return [means[_RESAMPLES // 40], means[-1 - _RESAMPLES // 40]]


def acceptance(prompts: Sequence[Measured], draft_length: int) -> dict[str, Any]:
    totals = [(sum(each.gains) - len(each.gains), len(each.gains)) for each in prompts]
    return {
        "acceptance_length": 1 + _ratio(totals),
        "acceptance_length_ci95": [1 + end for end in _interval(totals, draft_length)],
        "prompts": len(prompts),
    }


def _by_position(prompts: Sequence[Measured], draft_length: int) -> dict[str, Any]:
    positions = [
        [(sum(gain > position for gain in each.gains), len(each.gains)) for each in prompts]
        for position in range(1, draft_length + 1)
    ]
    return {
        "acceptance_by_position": [_ratio(totals) for totals in positions],
        "acceptance_by_position_ci95": [_interval(totals, 1.0) for totals in positions],
    }


def _milliseconds(seconds: list[float]) -> dict[str, float] | None:
    if not seconds:
        return None
    ordered = sorted(seconds)
    return {
        "median": 1000 * statistics.median(ordered),
        "p90": 1000 * ordered[len(ordered) * 9 // 10],
    }


def _rate(prompts: Sequence[Measured]) -> float:
    return sum(prompt.tokens for prompt in prompts) / sum(prompt.seconds for prompt in prompts)


def _speedup_interval(prompts: Sequence[Measured], plain: Sequence[Measured]) -> list[float] | None:
    """Resamples prompts in pairs, by their own latencies, and is centred on the measured figure."""
    theirs = {each.prompt: each.latency for each in plain}
    pairs = [(theirs[each.prompt], each.latency) for each in prompts if each.prompt in theirs]
    if len(pairs) < 2 or not all(map(min, pairs)):
        return None
    scale = _rate(prompts) / _rate(plain) / _ratio(pairs)
    return [scale * end for end in _interval(pairs, 0)]


def method_figures(
    prompts: Sequence[Measured], plain: Sequence[Measured], draft_length: int
) -> dict[str, Any]:
    drafted = 0 if prompts is plain else draft_length
    categories = sorted({name for each in prompts for name in each.categories}) if drafted else []
    return {
        **acceptance(prompts, drafted),
        **_by_position(prompts, draft_length),
        "acceptance_by_category": {
            name: acceptance([each for each in prompts if name in each.categories], drafted)
            for name in categories
        },
        "tokens_per_s": _rate(prompts),
        "speedup": _rate(prompts) / _rate(plain),
        "speedup_ci95": _speedup_interval(prompts, plain),
        "time_to_first_token_ms": _milliseconds(
            [s for p in prompts for s in p.first_token_seconds]
        ),
        "time_per_token_ms": _milliseconds([s for p in prompts for s in p.token_seconds]),
        "identical_to_target": sum(prompt.identical for prompt in prompts) / len(prompts),
        "tokens": sum(prompt.tokens for prompt in prompts),
        "steps": sum(len(prompt.gains) for prompt in prompts),
    }


def enforce_gate(figures: dict[str, Any], least: float | None) -> None:
    low, high = figures["acceptance_length_ci95"]
    if least is not None and high < least:
        raise StepError(
            "acceptance-too-low",
            f"acceptance length is {figures['acceptance_length']:.2f} (95% interval {low:.2f} to "
            f"{high:.2f}), wholly below --min-acceptance-length {least}",
        )
