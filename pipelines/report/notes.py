"""What a rehearsal proved, and what a trial forecasts, in words for the terminal and the report."""

import json
from dataclasses import asdict
from datetime import timedelta
from typing import Any

from common.targets.twin.options import NOTES
from slurm_factory import paths

from ..runs.outcome import Outcome, revisions_of
from ..runs.status import RunStatus
from .forecast import Forecast, forecasts
from .wording import sameness_in_words

_UNPROVED = [
    "memory, and the parallel sizes",
    "GPU kernels and quantised weights",
    "the serving engine, its flags, the container and Slurm",
    "the draft's quality or speed: the twin's weights are random",
]


def _rehearsal(status: RunStatus, outcome: Outcome) -> dict[str, list[str]]:
    name = f"{paths.TWIN}/{NOTES}"
    stored = status.run.site.read(status.run.folder, [name]).get(name)
    if stored is None:
        return {}
    twin = json.loads(stored)
    passed = [task.record.declaration for task in status.tasks if task.state == "succeeded"]
    proved = [declaration.rehearsal_proves for declaration in passed if declaration]
    if outcome.results and outcome.results.draft:
        proved.append(f"its {sameness_in_words(outcome.results.draft)}")
    skipped = [
        f"{task.record.name}, which was not run" for task in status.tasks if task.record.skipped
    ]
    size = f"{twin['parameters'] / 1e6:.1f}M-parameter"
    made_of = [f"the real {thing}" for thing in twin["real"]]
    return {
        f"Rehearsed on a random {size} {twin['model_class']}, with": made_of
        + [f"a stand-in: {thing}" for thing in twin["stand_ins"]],
        **({"It proved that": proved} if proved else {}),
        "It cannot prove": _UNPROVED + skipped,
    }


def _clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


def _size(gb: float) -> str:
    return f"{gb:,.{3 if gb < 10 else 0}f} GB"


def _forecast_line(forecast: Forecast) -> str:
    said = f"{forecast.task} {forecast.step}: {_clock(forecast.seconds)}"
    if forecast.elements > 1:
        said += f" for each of {forecast.elements} elements"
    if forecast.disk_gb:
        said += f", {_size(forecast.disk_gb)} of disk"
    pieces, limit = forecast.pieces, forecast.limit_seconds
    if limit is None:
        return said
    if pieces is None:
        return f"{said}; loading alone nearly fills the limit of {_clock(limit)}"
    if forecast.shardable:
        array = "0"
        if pieces > 1:
            array = f"0-{pieces - 1}"
        return f"{said}; array={array} or larger fits the limit of {_clock(limit)}"
    if pieces > 1:
        return f"{said}; it requeues {pieces - 1} times at its limit of {_clock(limit)}"
    return said


def _trial(status: RunStatus) -> dict[str, list[str]]:
    found = list(forecasts(status))
    if not found:
        return {}
    total = _clock(sum(forecast.seconds for forecast in found))
    disk = sum(forecast.disk_gb or 0 for forecast in found)
    return {
        "At the trial's rates, the full run takes": [
            *map(_forecast_line, found),
            f"in all: {total} with no time in the queue, and {_size(disk)} beside the checkpoints",
        ],
        "This assumes that": [
            "the first samples are typical of the rest",
            "a few dozen requests fill the engine; if they do not, the query will be faster",
            "the benchmark's answers run to their full length, and no gate asks for more of them",
        ],
    }


def notes_on(status: RunStatus, outcome: Outcome) -> dict[str, list[str]]:
    """Lists under their headings. A full run has none."""
    mode = status.run.record.mode
    if mode == "rehearsal":
        return _rehearsal(status, outcome)
    if mode == "trial":
        return _trial(status)
    return {}


def status_json(status: RunStatus) -> dict[str, Any]:
    said = status.to_json() | {"rehearsal": status.run.record.mode == "rehearsal"}
    said["revisions"] = revisions_of(status.run)
    said["reused"] = {name: each.run for name, each in status.run.record.reused.items()}
    if status.run.record.mode == "trial":
        said["forecast"] = [
            asdict(forecast) | {"seconds": forecast.seconds, "pieces": forecast.pieces}
            for forecast in forecasts(status)
        ]
    return said
