"""What of a run can be freed: all but its export, its reports and what another run reads."""

import os
from dataclasses import dataclass

from common.formats.manifest import FILE
from common.generation import hub_copy
from slurm_factory import paths
from slurm_factory.errors import SiteError

from ..plan.destination import is_under
from .run import Run

_BULKY = {
    "conversations": "conversations",
    "hidden-states": "hidden states",
    "training": "checkpoints",
}
# What stays of such a folder: it says what was there, and feeds the report.
_SMALL = (FILE, "metrics.jsonl", "held_out.json", "draftline", "mlruns", "wandb")


@dataclass(frozen=True)
class Item:
    folder: str
    what: str
    gb: float
    spared: str = ""
    """Why it stays."""


def _folders(run: Run) -> dict[str, str]:
    found = {
        f"{run.folder}/{paths.PACKAGES}": "packages",
        f"{run.folder}/{paths.IMAGES}": "container images",
        f"{run.folder}/{paths.SCRATCH}/{hub_copy.FOLDER}": "the copy of the Hub's prompts",
        f"{run.folder}/{paths.TWIN}/model": "the twin",
    }
    for task in (task for task in run.record.tasks if task.name not in run.record.reused):
        for output in (output for output in task.writes if output.kind in _BULKY):
            found[output.path] = _BULKY[output.kind]
            for attempt in range(2, run.record.attempt + 1):
                found[f"{output.path}.before-attempt-{attempt}"] = f"earlier {_BULKY[output.kind]}"
    return found


def _content(folder: str) -> list[str]:
    """A `find` for what goes. It follows no link, not even if the folder is one."""
    stays = [word for name in _SMALL for word in ("!", "-name", name)]
    return ["find", folder, "-mindepth", "1", "-maxdepth", "1", *stays]


def _gb(run: Run, folder: str) -> float | None:
    lines = run.site.run([*_content(folder), "-exec", "du", "-sk", "{}", "+"]).output.splitlines()
    fields = [line.partition("\t")[0] for line in lines]
    sizes = [int(field) for field in fields if field.isdigit()]
    if sizes:
        return sum(sizes) * 1024 / 1e9
    return None


def _reason_to_spare(run: Run, folder: str, read: dict[str, str]) -> str:
    if not is_under(folder, run.folder):
        return "it lies outside the run's folder"
    for path, reader in read.items():
        if is_under(path, folder) or is_under(folder, path):
            return f"the run {reader} reads it"
    outputs = (output for task in run.record.tasks for output in task.writes)
    inside = (o for o in outputs if o.kind not in _BULKY and is_under(o.path, folder))
    return next((f"it holds the {output.kind}" for output in inside), "")


def plan_cleaning(run: Run, keep_conversations: bool) -> list[Item]:
    read, items = read_by_others(run), []
    for folder, what in _folders(run).items():
        gb = _gb(run, folder)
        if gb is not None:
            if keep_conversations and what == "conversations":
                items.append(Item(folder, what, gb, "as asked"))
            else:
                items.append(Item(folder, what, gb, _reason_to_spare(run, folder, read)))
    return items


def free(run: Run, items: list[Item]) -> None:
    """The record first, so that no one takes what is half gone. A full disk may refuse that."""
    run.record.cleaned = sorted({*run.record.cleaned, *(item.folder for item in items)})
    run.record.is_cleaned = True
    try:
        run.save()
    except (OSError, SiteError) as error:
        if "Permission" in str(error):
            raise
    for item in items:
        result = run.site.run(
            [*_content(os.path.normpath(item.folder)), "-exec", "rm", "-rf", "{}", "+"]
        )
        if result.status:
            raise SiteError(f"cannot free {item.folder}: {result.errors}")
    run.save()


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
    read: dict[str, str] = {}
    for other in others:
        if other is None or other.record.is_cleaned:
            continue
        inputs = [path for task in other.record.tasks if not task.skipped for path in task.reads]
        if other.record.has_own_steps:
            inputs += [out.path for each in other.record.reused.values() for out in each.writes]
        read |= dict.fromkeys(inputs, other.folder)
    return read
