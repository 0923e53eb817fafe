"""`verify`: read every stored file of a run, and compare it with its checksum."""

from argparse import Namespace
from collections.abc import Iterator

from common.errors import counted
from slurm_factory.executors import ALIVE

from ...runs.audit import Inventory, note_faults
from ...runs.run import Run, find_run
from ...runs.status import RunStatus, read_status
from ..output import Output, command_line
from ..render.reading import read_aloud


def _inventories(status: RunStatus, output: Output) -> Iterator[Inventory]:
    """The run's own files, and those that it reads from other runs."""
    for task in status.tasks:
        if task.state in ALIVE:
            output.say(f"{task.record.name} is {task.state}, so its files are left out")
    yield status.inventory()
    reused = status.run.record.reused.values()
    for folder in sorted({each.run for each in reused}):
        other = status.run.other(folder)
        if other:
            yield read_status(other).inventory([r.task for r in reused if r.run == folder])


def _gone_runs(run: Run) -> Iterator[dict[str, str]]:
    """The reused outputs whose run is gone, or has been cleaned."""
    for name, reused in run.record.reused.items():
        other = run.other(reused.run)
        for each in reused.writes:
            if not run.record.is_cleaned and (other is None or each.path in other.record.cleaned):
                yield {"task": name, "file": each.path, "fault": "is of a run that is gone"}


def run(arguments: Namespace, output: Output) -> int:
    found = find_run(next(iter(arguments.words), None))
    output.say(f"run: {found.home}")
    damaged, files, unchecked, size = list(_gone_runs(found)), 0, 0, 0
    to_resume = []
    for inventory in _inventories(read_status(found), output):
        size += inventory.total_bytes
        read_aloud(inventory, output)
        damaged += [{"task": f.task, "file": f.path, "fault": f.fault} for f in inventory.faults]
        files += len(inventory.files)
        unchecked += sum(not (file.fault or file.checksum) for file in inventory.files)
        if inventory.run is found or inventory.faults:
            note_faults(inventory)
        if inventory.faults:
            to_resume.append(command_line("resume", str(inventory.run.home)))
    for each in damaged:
        output.say(f"{each['task']}: {each['file']} {each['fault']}", "red")
    output.say(f"{counted(files, 'file')}, {size / 1e9:,.3f} GB: {len(damaged):,} not whole")
    if unchecked:
        output.say(f"{unchecked:,} of them have no checksum, and were only parsed")
    for command in to_resume:
        output.say(f"To make them again:\n  {command}")
    said = {"files": files, "bytes": size, "without_checksum": unchecked, "damaged": damaged}
    output.data({"run": str(found.home), "ok": not damaged, **said})
    return int(bool(damaged))
