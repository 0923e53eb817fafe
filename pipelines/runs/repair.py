"""From a run's damaged files to what a resume deletes, and which elements make it again."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field

from common.formats import held_out, parts
from common.formats.names import CHECKPOINTS
from slurm_factory.arrays import Array
from slurm_factory.errors import SiteError

from .audit import PROMPTS, StoredFile, stored_manifest
from .record import TaskRecord
from .run import Run


@dataclass
class Repair:
    """What one task needs."""

    deleted: list[str] = field(default_factory=list)
    """Damaged files, and those that mean nothing without them."""
    lost_parts: dict[str, list[int]] = field(default_factory=dict)
    """By folder. They stay promised, so that no later task goes on without them."""
    set_aside: list[str] = field(default_factory=list)
    needs_one_element: bool = False
    needs_all_elements: bool = False
    is_hopeless: bool = False
    """Whether its folder no longer says what it holds, so that all its work must be redone."""
    may_change_the_draft: bool = False


def _add_training(repair: Repair, task: TaskRecord, file: StoredFile) -> None:
    """A finished training has no need of a checkpoint, so it is not trained again to get one."""
    first, *rest = os.path.relpath(file.path, file.output.path).split("/")
    if first == CHECKPOINTS:
        repair.deleted.append(f"{file.output.path}/{first}/{rest[0]}")
        return
    repair.deleted.append(f"{file.output.path}/{first}")
    repair.needs_all_elements |= not rest
    if first == held_out.FILE:
        # It is written together with the export.
        repair.set_aside += [output.path for output in task.writes if output.kind == "draft"]


def _add(repair: Repair, task: TaskRecord, file: StoredFile) -> None:
    folder, kind = file.output.path, file.output.kind
    if kind == PROMPTS:
        # The job that prepares them comes with the task, and finds the damage itself.
        repair.needs_one_element = True
    elif kind == "draft":
        repair.set_aside.append(folder)
        repair.needs_all_elements = True
    elif kind == "training":
        _add_training(repair, task, file)
    elif file.part is None:
        repair.deleted.append(file.path)
        repair.needs_all_elements = True
        repair.is_hopeless |= task.has_grown
    else:
        part = f"{folder}/part-{file.part:05d}"
        repair.deleted += [f"{folder}/{parts.receipt_name(file.part)}"]
        repair.deleted += [part + ending for ending in set(parts.SUFFIXES.values())]
        if task.shardable:
            repair.lost_parts.setdefault(folder, []).append(file.part)
        else:
            repair.needs_all_elements = True


def repair_of(run: Run, task: TaskRecord, faults: Sequence[StoredFile]) -> Repair:
    """Only folders that today's plan also has count, since anyone may have written the record."""
    repair = Repair()
    own = [file for file in faults if file.task == task.name]
    for file in own:
        if file.output in task.writes or file.output.kind == PROMPTS:
            _add(repair, task, file)
    if repair.set_aside:
        training = task.output("training")
        has_checkpoints = bool(run.site.walk([f"{training}/{CHECKPOINTS}"], depth=2))
        is_hit = any(f"/{CHECKPOINTS}/" in file.path for file in own)
        repair.may_change_the_draft = is_hit or not has_checkpoints
    return repair


def elements_for(run: Run, repair: Repair, array: Array) -> Array:
    """The elements that make what is lost. The k-th of n owns every n-th part."""
    if repair.needs_all_elements:
        return array
    places = set()
    if repair.needs_one_element:
        places.add(0)
    for folder, lost in repair.lost_parts.items():
        planned = stored_manifest(run, folder)
        if planned is None:
            return array
        numbers = enumerate(planned.planned_parts)
        places |= {at % len(array.indices) for at, part in numbers if part in lost}
    return array.only(array.indices[place] for place in places)


def clear_away(run: Run, repair: Repair) -> None:
    """If this is cut short, the next resume finds the rest."""
    for folder, lost in repair.lost_parts.items():
        run.site.write(folder, dict([parts.finished_file(lost)]))
    names = "".join(f"{path}\0" for path in repair.deleted)
    if names:
        result = run.site.run(["xargs", "-0", "rm", "-rf", "--"], names)
        if result.status:
            raise SiteError(f"cannot delete the damaged files: {result.errors}")
