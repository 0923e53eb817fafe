"""Which other runs read a run's output."""

import os

from slurm_factory import paths
from slurm_factory.errors import SiteError

from .run import Run

_NOTES = ".readers"


def _note(folder: str) -> str:
    """Beside the run and not in it, since reading a run must leave it as it is."""
    parent, name = os.path.split(folder)
    return f"{parent}/{_NOTES}/{name}"


def announce(reader: Run) -> list[str]:
    """Tell the runs that it reuses, since it may lie in another `job_dir`. Gives those untold."""
    untold = []
    for folder in {reused.run for reused in reader.record.reused.values()}:
        name = f"{_note(folder)}.{os.path.basename(reader.folder)}"
        try:
            reader.site.write("/", {name: os.fsencode(reader.folder)})
        except (OSError, SiteError):
            untold.append(folder)
    return untold


def run_folders(run: Run) -> list[str]:
    """All in its `job_dir`."""
    job_dir = os.path.dirname(os.path.dirname(run.folder))
    depth = ["-mindepth", "3", "-maxdepth", "3"]
    listed = run.site.run(["find", f"{job_dir}/", *depth, "-name", paths.RECORD, "-print0"]).output
    return [os.path.normpath(os.path.dirname(name)) for name in listed.split("\0") if name]


def read_by_others(run: Run) -> dict[str, str]:
    """Each path that another run reads, with that run. One that was cleaned reads no more."""
    noted = map(os.fsdecode, run.site.read("/", [f"{_note(run.folder)}.*"]).values())
    others = (run.other(folder) for folder in {*run_folders(run), *noted} - {run.folder})
    return {
        path: other.folder
        for other in others
        if other and not other.record.is_cleaned
        for task in other.record.tasks
        for path in (task.reads if not task.skipped else [])
    }
