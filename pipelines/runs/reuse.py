"""`--from RUN`: skip the tasks whose output that run has, and read it from there."""

import json
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

from common.formats.manifest import FILE, OLDEST_VERSIONS
from common.options.declaration import Reads, Writes
from slurm_factory.errors import SiteError
from slurm_factory.executors import ALIVE

from ..findings import CommandError
from ..plan.destination import is_under
from ..plan.plan import Plan, Relocation
from ..plan.tasks import PlannedTask
from ..recipe.layers import Layers
from ..recipe.merge import merge
from ..recipe.nodes import Node
from .record import Reused, TaskRecord
from .run import Run
from .status import TaskStatus, read_status
from .work import changes, gate_changes, task_records

_USABLE = ("succeeded", "partial")
_MOST_REASONS = 3


@dataclass
class Reuse:
    reused: dict[str, Reused] = field(default_factory=dict)
    """By task of the new run."""
    reasons: dict[str, str] = field(default_factory=dict)
    """The same: why it runs."""
    moved: dict[str, str] = field(default_factory=dict)
    """From where the new run would have written, to the folder that it reads instead."""
    remade: set[str] = field(default_factory=set)
    """The folders that the new run writes itself."""


def _candidates(source: Run) -> Iterator[tuple[Run, TaskStatus]]:
    """Its own tasks, and those that it took from other runs."""
    yield from ((source, task) for task in read_status(source).tasks if task.state != "skipped")
    for reused in source.record.reused.values():
        origin = source.other(reused.run)
        if origin:
            tasks = read_status(origin).tasks
            yield from ((origin, task) for task in tasks if task.record.name == reused.task)


def _difference(
    task: PlannedTask, wanted: TaskRecord, run: Run, done: TaskRecord, reuse: Reuse
) -> str:
    """Why `done` is other work than the task's, if it is. Where each one writes does not count."""
    outputs = {option.name for option, _ in task.paths(Writes)}
    inputs = {option.name: wanted.content[option.name] for option, _ in task.paths(Reads)}
    if any(path in reuse.remade for path in inputs.values()):
        return "its input differs"
    there = {name: reuse.moved[path] for name, path in inputs.items() if path in reuse.moved}
    wanted = wanted.model_copy(update={"content": wanted.content | there})
    found = [each for each in changes(run, done, wanted, task) if each.name not in outputs]
    found += gate_changes(run, done, wanted, task)
    return "; ".join(map(str, found[:_MOST_REASONS]))


def _is_outdated(run: Run, task: TaskRecord) -> bool:
    """Whether it wrote a version of a format that its step no longer continues."""
    oldest = {
        f"{output.path}/{FILE}": OLDEST_VERSIONS.get(output.kind, 1) for output in task.writes
    }
    found = run.site.read("/", oldest)
    return any(json.loads(found[name]).get("version", 0) < oldest[name] for name in found)


def _obstacle(run: Run, task: TaskStatus) -> str:
    if task.state in ALIVE:
        raise CommandError(
            f"{task.record.name} of {run.folder} is {task.state}; wait until it ends"
        )
    if any(output.path in run.record.cleaned for output in task.record.writes):
        return "its output there was cleaned away"
    if task.state not in _USABLE:
        return f"its state there is {task.state}"
    if _is_outdated(run, task.record):
        return "an earlier draftline made it in another way"
    return ""


def find_reuse(plan: Plan, source: Run) -> Reuse:
    """Decide for each of the plan's steps whether `source` has done the same work."""
    if source.record.mode != "run":
        raise CommandError(f"{source.home} is a {source.record.mode}, whose output is of no use")
    if (source.ssh and source.ssh.host) != (plan.destination.ssh and plan.destination.ssh.host):
        raise CommandError(f"{source.home} is on another machine than this run would be")
    reuse, candidates = Reuse(), list(_candidates(source))
    for task, wanted in zip(plan.tasks, task_records(plan), strict=True):
        if task.skipped or task.options is None:
            continue
        reuse.reasons[task.name] = f"that run has no {wanted.step}"
        for run, old in candidates:
            if old.record.step != wanted.step:
                continue
            reason = _difference(task, wanted, run, old.record, reuse) or _obstacle(run, old)
            reuse.reasons[task.name] = reason
            if not reason:
                writes = old.record.writes
                reuse.moved |= {a.path: b.path for a, b in zip(wanted.writes, writes, strict=True)}
                reuse.reused[task.name] = Reused(
                    run=run.folder, task=old.record.name, writes=writes
                )
                break
        else:
            reuse.remade |= {output.path for output in wanted.writes}
    return reuse


def _mounting(plan: Plan, task: PlannedTask, folders: Iterable[str]) -> dict[str, object]:
    """The keys that let the task's container read these folders, and not write them."""
    mounts = [f"{folder}:{folder}:ro" for folder in folders]
    if not (mounts and plan.container(task)):
        return {}
    return {"slurm_config": {"container_mounts": [*task.source.slurm.container_mounts, *mounts]}}


def _reading(plan: Plan, task: PlannedTask, reuse: Reuse, own: dict[str, str]) -> dict[str, object]:
    """The keys that point one of our steps at the other run's output."""
    assert task.options

    def new_path(path: str) -> str | None:
        return reuse.moved.get(os.path.normpath(plan.host_path(path)))

    arguments: dict[str, object] = {**own}
    folders, repointed = [], task.repointed(new_path)
    for option, path in task.paths(Reads):
        there = new_path(path)
        if there:
            arguments[option.name] = repointed[option.name]
            folders.append(there)
        if there and path in task.caches:
            arguments |= task.options.read_only_values(option.name)
    layer = _mounting(plan, task, folders)
    if arguments:
        layer["args"] = arguments
    return layer


def layers_with(reuse: Reuse, plan: Plan, source: Run) -> Layers:
    """The recipe, changed so that it reads the other run's output, and never writes there."""
    theirs = {output.path for task in source.record.tasks for output in task.writes}
    theirs |= set(reuse.moved.values())
    relocation, tasks = Relocation(plan), dict[str, object]()
    for task in plan.active:
        if task.options is None:
            # A user's own step finds those folders through the links of `link_reused`.
            tasks[task.name] = _mounting(plan, task, reuse.moved.values())
            continue
        paths = {option.name: path for option, path in task.paths(Reads) + task.paths(Writes)}
        own = {k: v for k, v in relocation.of(task).items() if os.path.normpath(paths[k]) in theirs}
        if task.name not in reuse.reused:
            tasks[task.name] = _reading(plan, task, reuse, own)
        elif own:
            # Should it ever run after all, it writes to its own run.
            tasks[task.name] = {"skip": True, "args": own}
        else:
            tasks[task.name] = {"skip": True}
    layers = plan.recipe.layers
    root = merge(layers.root, Node.of({"pipeline": tasks}, layers.root.at))
    return replace(layers, root=root)


def link_reused(run: Run) -> None:
    """Let a user's own step find each reused output at the path where this run would write it.

    Rewriting its arguments would not do: its script may know that path by itself.
    """
    if not run.record.has_own_steps:
        return
    links: dict[str, str] = {}
    for task in run.record.tasks:
        if task.name in run.record.reused:
            theirs = run.record.reused[task.name].writes
            links |= {a.path: b.path for a, b in zip(task.writes, theirs, strict=True)}
    # Neither a later link nor a task of this run may end up inside the other run.
    written = [out.path for task in run.record.tasks if not task.skipped for out in task.writes]
    made: list[str] = []
    for here in sorted(links):
        is_covered = any(is_under(here, link) for link in made)
        holds_output = any(is_under(path, here) for path in written)
        if is_covered or holds_output or not is_under(here, run.folder):
            continue
        run.site.write(os.path.dirname(here), {}, ["."])
        result = run.site.run(["ln", "-s", "--", links[here], here])
        if result.status:
            raise SiteError(f"cannot link {here} to {links[here]}: {result.errors}")
        made.append(here)


def unlink_reused(run: Run, task: TaskRecord) -> None:
    """Remove the links that lead `task`'s output into another run, before a resume runs it."""
    reused = [each for each in run.record.tasks if each.name in run.record.reused]
    for link in (output.path for each in reused for output in each.writes):
        if is_under(link, run.folder) and any(is_under(out.path, link) for out in task.writes):
            run.site.run(["find", link, "-maxdepth", "0", "-type", "l", "-delete"])
