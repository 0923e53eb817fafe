"""`runs`: all runs in a folder, with their owner, state and GPU hours."""

import os
from argparse import Namespace
from pathlib import Path
from typing import Any

from slurm_factory.errors import SiteError

from ...findings import CommandError
from ...plan.destination import DEFAULT_JOB_DIR
from ...recipe.cluster import callers_site
from ...runs.run import open_run, runs_under
from ...runs.status import gpu_hours, read_status
from ..output import Output
from ..render.tables import aligned


def _folder(arguments: Namespace) -> str:
    """On a laptop the profile's folder does not exist, and `runs/` points to the real ones."""
    if arguments.words:
        folder = os.path.expanduser(arguments.words[0])
        if not os.path.isdir(folder):
            raise CommandError(f"{folder} is no folder")
        return str(folder)
    named = callers_site(arguments.cluster).get("job_dir")
    folder = ""
    if named:
        folder = os.path.expanduser(named.text)
    if os.path.isdir(folder):
        return folder
    return DEFAULT_JOB_DIR


def _row(home: Path) -> dict[str, Any]:
    """One run that cannot be read must not hide the others."""
    try:
        status = read_status(open_run(home))
        record, hours = status.run.record, gpu_hours(status)
    except (CommandError, SiteError, OSError) as error:
        return {"run": str(home), "state": "unreadable", "error": str(error)}
    known = record.model_dump(include={"job_name", "owner", "created", "mode"})
    return {"run": str(home), **known, "state": status.state, "gpu_hours": round(hours, 4)}


def run(arguments: Namespace, output: Output) -> int:
    folder = _folder(arguments)
    rows = [
        _row(home.absolute()) for home in sorted(runs_under(Path(folder)), key=lambda p: p.name)
    ]
    table = [["run", "owner", "state", "GPU hours", ""]]
    for row in rows:
        output.data(row)
        name, hours = min(os.path.relpath(row["run"]), row["run"], key=len), row.get("gpu_hours")
        note = row.get("error") or (row["mode"] if row["mode"] != "run" else "")
        shown = [name, row.get("owner") or "-", row["state"]]
        table.append([*shown, "-" if hours is None else f"{hours:.2f}", str(note)])
    output.say(aligned(table) if rows else f"{folder} holds no run")
    return 0
