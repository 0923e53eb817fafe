"""`--from RUN`: skip the tasks whose output that run has, and read it from there."""

import json
import os
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from common.data.manifest import FILE, VERSIONS
from common.options.declaration import Reads, Writes
from slurm_factory.executors import ALIVE

from ..findings import CommandError
from ..recipe.layers import Layers
from ..recipe.merge import merge
from ..recipe.nodes import Node
from .plan import Plan
from .record import Reused, TaskRecord
from .relocation import Relocation
from .run import Run
from .status import TaskStatus, read_status
from .submit import task_record
from .tasks import PlannedTask

_USABLE = ("succeeded", "partial")


@dataclass
class Reuse:
    reused: dict[str, Reused] = field(default_factory=dict)
    """By task of the new run."""
    reasons: dict[str, str] = field(default_factory=dict)
    """The same: why it runs."""
    moved: dict[str, str] = field(default_factory=dict)
    """From where the new run would have written, to the folder that it reads instead."""


def _candidates(source: Run) -> Iterator[tuple[Run, TaskStatus]]:
    """Its own tasks, and those that it took from other runs."""
    yield from ((source, task) for task in read_status(source).tasks if task.state != "skipped")
    for reused in source.record.reused.values():
        if origin := source.other(reused.run):
            tasks = read_status(origin).tasks
            yield from ((origin, task) for task in tasks if task.record.name == reused.task)


def _difference(new: TaskRecord, old: TaskRecord, outputs: set[str], moved: dict[str, str]) -> str:
    """A file counts by its content, so that a teammate's copy of it is the same."""
    for name, value in new.content.items():
        before, digest = old.content.get(name, value), new.digests.get(name)
        if digest and name in old.digests:
            if digest != old.digests[name]:
                return f"the content of {value} differs"
        elif name not in outputs and before != (
            moved.get(value, value) if type(value) is str else value
        ):
            is_made = type(value) is str and any(before == output for output in old.reads)
            return "its input differs" if is_made else f"{name} was {json.dumps(before)}"
    for name in new.gates | old.gates:
        if new.gates.get(name) != old.gates.get(name):
            return f"{name} was {json.dumps(old.gates.get(name))}"
    return ""


def _is_outdated(run: Run, task: TaskRecord) -> bool:
    """Whether it wrote an earlier version of a format than its step writes now."""
    versions = {f"{output.path}/{FILE}": VERSIONS.get(output.kind) for output in task.writes}
    found = run.site.read("/", versions)
    return any(json.loads(found[name]).get("version") != versions[name] for name in found)


def _obstacle(run: Run, task: TaskStatus) -> str:
    if task.state in ALIVE:
        raise CommandError(
            f"{task.record.name} of {run.folder} is {task.state}; wait until it ends"
        )
    if any(output.path in run.record.cleaned for output in task.record.writes):
        return "its output there was cleaned away"
    if task.state not in _USABLE:
        return f"its state there is {task.state}"
    return "an earlier draftline made it in another way" if _is_outdated(run, task.record) else ""


def find_reuse(plan: Plan, source: Run) -> Reuse:
    if source.record.mode != "run":
        raise CommandError(f"{source.home} is a {source.record.mode}, whose output is of no use")
    if (source.ssh and source.ssh.host) != (plan.destination.ssh and plan.destination.ssh.host):
        raise CommandError(f"{source.home} is on another machine than this run would be")
    reuse, candidates = Reuse(), list(_candidates(source))
    for task in (task for task in plan.active if task.options):
        new, outputs = task_record(plan, task), {option.name for option, _ in task.paths(Writes)}
        reuse.reasons[task.name] = f"that run has no {new.step}"
        for run, old in (pair for pair in candidates if pair[1].record.step == new.step):
            reason = _difference(new, old.record, outputs, reuse.moved) or _obstacle(run, old)
            reuse.reasons[task.name] = reason
            if not reason:
                writes = old.record.writes
                reuse.moved |= {a.path: b.path for a, b in zip(new.writes, writes, strict=True)}
                reuse.reused[task.name] = Reused(
                    run=run.folder, task=old.record.name, writes=writes
                )
                break
    return reuse


def _reading(plan: Plan, task: PlannedTask, reuse: Reuse, own: dict[str, str]) -> dict[str, object]:
    there = {
        option.name: found
        for option, path in task.paths(Reads)
        if (found := reuse.moved.get(os.path.normpath(plan.host_path(path))))
    }
    # It would add to the other run's dump.
    complete = (
        {"data.on_missing": "skip"} if task.caches and "data.offline_data_path" in there else {}
    )
    layer: dict[str, object] = {"args": own | there | complete} if own or there else {}
    if there and plan.container(task):
        mounts = [f"{folder}:{folder}:ro" for folder in there.values()]
        layer["slurm_config"] = {"container_mounts": [*task.source.slurm.container_mounts, *mounts]}
    return layer


def layers_with(reuse: Reuse, plan: Plan, source: Run) -> Layers:
    """The recipe, changed so that it never writes where the other run has."""
    theirs = {output.path for task in source.record.tasks for output in task.writes}
    theirs |= set(reuse.moved.values())
    relocation, tasks = Relocation(plan), dict[str, object]()
    for task in (task for task in plan.active if task.options):
        paths = {option.name: path for option, path in task.paths(Reads) + task.paths(Writes)}
        own = {k: v for k, v in relocation.of(task).items() if os.path.normpath(paths[k]) in theirs}
        layer = _reading(plan, task, reuse, own)
        # Should it ever run after all, it writes to its own run.
        kept = {"skip": True, **({"args": own} if own else {})}
        tasks[task.name] = kept if task.name in reuse.reused else layer
    layers = plan.recipe.layers
    root = merge(layers.root, Node.of({"pipeline": tasks}, layers.root.at))
    return replace(layers, root=root)
