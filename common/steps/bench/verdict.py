"""What the measurements say together: the sweep, the draft length to use, and warnings."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from ...data.held_out import HeldOut, acceptance_length
from ...errors import StepError
from .measurements import BEFORE, DRAFT, PLAIN, Measurement
from .options import BenchOptions
from .results import Measured, acceptance, method_figures

# A longer draft costs more under load, so it must win by more than timing noise.
_CLEAR_WIN = 1.02
# Of the drafted tokens that the trainer saw accepted. Rounding in bf16 costs far less.
_LEAST_SHARE_DELIVERED = 0.8

Parts = Iterable[tuple[Measurement, list[Measured]]]


def sweep(options: BenchOptions, methods: Sequence[str], parts: Parts) -> list[dict[str, Any]]:
    pooled: dict[tuple[str, int, int], list[Measured]] = defaultdict(list)
    for each, prompts in parts:
        if not each.held_out:
            pooled[each.method, each.draft_length, each.concurrency] += prompts
    if not all(pooled.values()):
        raise StepError("bad-data", "no prompt fits --max-seq-len and the chat template")

    def figures(method: str, length: int, at_once: int) -> dict[str, Any]:
        prompts = pooled[method, 0 if method == PLAIN else length, at_once]
        return method_figures(prompts, pooled[PLAIN, 0, at_once], length)

    return [
        {
            "draft_length": length,
            "concurrency": at_once,
            "methods": {method: figures(method, length, at_once) for method in methods},
        }
        for at_once in options.concurrency
        for length in options.draft_length
    ]


def recommendations(points: Sequence[dict[str, Any]], method: str) -> list[dict[str, Any]]:
    """For each concurrency, the shortest draft length that no other clearly beats."""
    chosen = []
    for at_once in dict.fromkeys(point["concurrency"] for point in points):
        speedups = {
            point["draft_length"]: point["methods"][method]["speedup"]
            for point in points
            if point["concurrency"] == at_once
        }
        length = min(n for n, s in speedups.items() if s * _CLEAR_WIN >= max(speedups.values()))
        chosen.append({"concurrency": at_once, "draft_length": length, "speedup": speedups[length]})
    return chosen


def against_training(parts: Parts, samples: Sequence[HeldOut]) -> dict[str, Any] | None:
    for each, prompts in parts:
        if each.held_out and prompts:
            same = [samples[prompt.prompt] for prompt in prompts]
            trained = acceptance_length(same, each.draft_length)
            return acceptance(prompts, each.draft_length) | {"in_training": trained}
    return None


def warnings(held_out: dict[str, Any] | None, engine: str) -> list[str]:
    if held_out is None:
        return []
    served, trained = held_out["acceptance_length"], held_out["in_training"]
    is_far = served - 1 < _LEAST_SHARE_DELIVERED * (trained - 1)
    if not (is_far and held_out["acceptance_length_ci95"][1] < trained):
        return []
    return [
        f"on the same {held_out['prompts']} held-out prompts, acceptance length is {served:.2f} in "
        f"{engine} and was {trained:.2f} in training. The engine does not run the draft as it was "
        "trained: compare the target's weights, the layer ids and the rope settings."
    ]


def against_before(methods: dict[str, Any]) -> list[str]:
    before, after = (methods.get(name, {}).get("acceptance_length", 0) for name in (BEFORE, DRAFT))
    if after >= before or not after:
        return []
    return [
        f"acceptance length was {before:.2f} before training, and is {after:.2f} now. Keep the "
        "earlier draft, or train on more data like these prompts, at a lower rate."
    ]
