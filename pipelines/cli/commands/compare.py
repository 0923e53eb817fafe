"""`compare`: runs ranked by acceptance length, beside the settings in which they differ."""

import json
import os
from argparse import Namespace
from pathlib import Path
from typing import Any

from ...findings import CommandError
from ...runs.outcome import read_outcome
from ...runs.run import Run, open_run, runs_under
from ...runs.sightings import look_at
from ...runs.status import RunStatus, status_of
from ...runs.work import whole_settings
from ..output import Output
from ..render.tables import aligned

_FIGURES = ("acceptance_length", "acceptance_length_ci95", "speedup", "speedup_ci95")


def _runs(names: list[str], output: Output) -> tuple[list[Run], int]:
    """And how many rehearsals and trials in the folders were passed over."""
    homes: list[Path] = []
    for name in names:
        found = runs_under(Path(name).expanduser())
        if not found:
            raise CommandError(f"{name} is no run folder, and holds none")
        homes += sorted(found)
    if not homes:
        raise CommandError("name some runs, or a folder that holds them: compare RUN ...")
    named = {Path(name).expanduser().resolve() for name in names}
    runs = {}
    for home in dict.fromkeys(map(Path.resolve, homes)):
        try:
            runs[home] = open_run(home)
        except CommandError as error:
            if home in named or len(homes) == 1:
                raise
            output.say(f"left out: {error}", "yellow")
    if not runs:
        raise CommandError("none of these runs can be read")
    wanted = [run for home, run in runs.items() if home in named or run.record.mode == "run"]
    if wanted:
        return (wanted, len(runs) - len(wanted))
    return (list(runs.values()), 0)


def _settings(run: Run, fingerprinted: set[tuple[str | None, str]]) -> dict[str, Any]:
    """Those that decide an output. Where one task hands on to the next is not among them."""
    record, recorded, settings = run.record, whole_settings(run), {}
    made = {output.path for task in record.tasks for output in task.writes}
    made |= {output.path for reused in record.reused.values() for output in reused.writes}
    for task in record.tasks:
        for name, value in recorded[task.name].items():
            if name in task.digests and (task.step, name) in fingerprinted:
                value = f"{os.path.basename(value)} ({task.digests[name][:6]})"
            if not (isinstance(value, str) and value in made):
                settings[f"{task.step or task.name}.{name}"] = value
    return settings


def _row(status: RunStatus, settings: dict[str, Any]) -> dict[str, Any]:
    run = status.run
    results = read_outcome(run).results
    draft = {}
    if results and len(results.drafts) > 1:
        _, fastest = results.ranking[0]
        draft = fastest.model_dump(include=set(_FIGURES))
    elif results and results.draft:
        draft = results.draft.model_dump(include=set(_FIGURES))
    row = {"run": str(run.home), "state": status.state, "mode": run.record.mode}
    return row | {"settings": settings} | {name: draft.get(name) for name in _FIGURES}


def _with_interval(row: dict[str, Any], name: str) -> str:
    if row[name] is None:
        return "-"
    interval = row[f"{name}_ci95"]
    return f"{row[name]:.3f}" + (" ({:.3f} to {:.3f})".format(*interval) if interval else "")


def _cells(row: dict[str, Any]) -> list[str]:
    name = "/".join(Path(row["run"]).parts[-2:])
    values = (v if isinstance(v, str) else json.dumps(v) for v in row["settings"].values())
    figures = (_with_interval(row, figure) for figure in ("acceptance_length", "speedup"))
    if row["mode"] == "run":
        state = row["state"]
    else:
        state = row["mode"]
    return [str(row["rank"] or "-"), name, state, *figures, *values]


def _remarks(runs: list[Run], rows: list[dict[str, Any]], differing: list[str]) -> list[str]:
    ranked, said = [row for row in rows if row["rank"]], []
    measuring = {task.step for run in runs for task in run.record.tasks if task.output("benchmark")}
    if any(name.partition(".")[0] in measuring for name in differing):
        said.append("their benchmarks differ, so their figures are not strictly comparable")
    if (
        ranked[1:]
        and ranked[0]["acceptance_length_ci95"][0] <= ranked[1]["acceptance_length_ci95"][1]
    ):
        said.append("the intervals of the first two overlap, so their order may be chance")
    return said


def run(arguments: Namespace, output: Output) -> int:
    runs, passed_over = _runs(arguments.words, output)
    # An input shows by its content only if every run has recorded that.
    known = [{(task.step, name) for task in r.record.tasks for name in task.digests} for r in runs]
    settings = [_settings(each, set.intersection(*known)) for each in runs]
    names = dict.fromkeys(name for each in settings for name in each)
    differing = [n for n in names if len({json.dumps(each.get(n)) for each in settings}) > 1]
    rows = [
        _row(status_of(look), {name: own.get(name) for name in differing})
        for look, own in zip(look_at(runs), settings, strict=True)
    ]
    rows.sort(key=lambda row: (row["mode"] != "run", -(row["acceptance_length"] or 0)))
    for rank, row in enumerate(rows, 1):
        row["rank"] = rank if row["acceptance_length"] and row["mode"] == "run" else None
        output.data(row)
    heads = ["", "run", "state", "acceptance length", "speed-up", *differing]
    output.say(aligned([heads, *map(_cells, rows)]))
    for remark in _remarks(runs, rows, differing):
        output.say(remark, "yellow")
    if passed_over:
        output.say(f"rehearsals and trials left out: {passed_over}")
    return 0
