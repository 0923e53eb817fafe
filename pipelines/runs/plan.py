"""A plan: a recipe's tasks as jobs for one destination. Making one has no side effects."""

import os
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import takewhile
from pathlib import Path

from common.engines.table import ENGINES
from common.options.declaration import SCRATCH, SCRATCH_VARIABLE, Reads, Writes
from slurm_factory import paths
from slurm_factory.arrays import Array
from slurm_factory.jobs import Container, Edge, Job, Layout

from ..bundled import find_file
from ..recipe.image import Image
from ..recipe.inline import inline_command
from ..recipe.recipe import Recipe
from ..recipe.target import Target
from .destination import MIRROR, Destination, is_under
from .inheritance import follow_the_query
from .preflight import preflight_jobs
from .staging import image_need, needs_of, offline_environment, requirements_of, staging_folder
from .targets import find_targets
from .tasks import PlannedTask, plan_task

_LAYOUTS: dict[str, Layout] = {
    "one": "one",
    "per-node": "per-node",
    "per-gpu": "per-node",
    "mpi": "per-task",
}


@dataclass(frozen=True)
class Plan:
    recipe: Recipe
    destination: Destination
    tasks: list[PlannedTask]

    @classmethod
    def of(cls, recipe: Recipe, destination: Destination) -> "Plan":
        remote = destination.ssh is not None
        tasks = [plan_task(task, recipe, remote) for task in recipe.tasks]
        follow_the_query(tasks)
        return cls(recipe, destination, tasks)

    @cached_property
    def active(self) -> list[PlannedTask]:
        return [task for task in self.tasks if not task.skipped]

    @cached_property
    def sent_inputs(self) -> dict[str, str]:
        """Inputs that must travel to a remote site, and their names in its run folder."""
        local = [path for task in self.tasks for path in task.local_inputs if self.destination.ssh]
        return {
            path: f"{paths.INPUTS}/{self.destination.attempt}.{number}/{os.path.basename(path)}"
            for number, path in enumerate(dict.fromkeys(local))
        }

    def host_path(self, path: str) -> str:
        """Where a task's path lies on the site, outside any container."""
        return self.as_given(path, in_container=False)

    def as_given(self, text: str, in_container: bool) -> str:
        for path, name in self.sent_inputs.items():
            if text == path or text.endswith(f"={path}"):
                return f"{text.removesuffix(path)}{self.destination.folder}/{name}"
        return self.destination.real(text, in_container)

    def script_copy(self, task: PlannedTask) -> str:
        """Where the run keeps a user's own script."""
        return f"{paths.CODE}/{task.name}/{Path(task.script or '').name}"

    def requirements_copy(self, task: PlannedTask) -> str:
        return f"{paths.CODE}/{task.name}/requirements.txt"

    def requirements_file(self, task: PlannedTask) -> Path | None:
        name = task.source.settings.reqs_file
        return find_file(name, self.recipe.layers.bases) if name else None

    def _mounts(self, task: PlannedTask) -> Iterator[str]:
        place = self.destination
        yield f"{place.folder}:{place.folder}"
        yield f"{place.scratch}:{SCRATCH}"
        if place.mirror:
            yield f"{place.mirror}:{MIRROR}"
        listed = [*self.recipe.profile.mounts, *task.source.slurm.container_mounts]
        listed = [mount if ":" in mount else f"{mount}:{mount}" for mount in listed]
        yield from listed
        reached = [place.folder, SCRATCH, MIRROR, *(mount.split(":")[1] for mount in listed)]
        for _, path in () if place.ssh else task.paths(Reads) + task.paths(Writes):
            if os.path.isabs(path) and not any(is_under(path, folder) for folder in reached):
                nearest = path if os.path.exists(path) else os.path.dirname(path)
                if nearest != "/" and os.path.exists(nearest):
                    yield f"{nearest}:{nearest}"

    def container(self, task: PlannedTask) -> Container | None:
        image, profile = task.source.slurm.container, self.recipe.profile
        if not image or profile.container_runtime == "none" or self.destination.executor == "local":
            return None
        mounts = tuple(dict.fromkeys(self._mounts(task)))
        return Container(profile.container_runtime, image, mounts, tuple(profile.container_args))

    def engine(self, task: PlannedTask) -> str | None:
        """The engine that would run: a script may fall back on the one in its container."""
        fallback, container = task.step.fallback if task.step else "", self.container(task)
        if fallback and container and Image.parse(container.image).engine == fallback:
            return fallback
        return task.engine

    def _layout(self, task: PlannedTask) -> Layout:
        if engine := self.engine(task):
            return _LAYOUTS[ENGINES[engine].layout]
        return _LAYOUTS[task.step.options.layout] if task.step else "per-task"

    def before(self, task: PlannedTask) -> list[PlannedTask]:
        return list(takewhile(lambda other: other is not task, self.active))

    def writer_of(self, path: str, reader: PlannedTask) -> PlannedTask | None:
        """The last of our steps that writes the folder `path` before `reader` starts."""
        writers = (
            task
            for task in reversed(self.before(reader))
            for _, written in task.paths(Writes)
            if os.path.normpath(written) == os.path.normpath(path)
        )
        return next(writers, None)

    def feeder(self, task: PlannedTask, step: str) -> PlannedTask | None:
        """The earlier task of this step whose output `task` reads."""
        writers = (self.writer_of(path, task) for _, path in task.paths(Reads))
        return next((w for w in writers if w and w.step_name == step), None)

    @cached_property
    def targets(self) -> dict[str, Target]:
        """By task, for those whose model is known."""
        return find_targets(self)

    def argv(self, task: PlannedTask) -> list[str]:
        in_container = self.container(task) is not None
        return [self.as_given(word.text, in_container) for word in task.words]

    def environment(self, task: PlannedTask) -> dict[str, str]:
        in_container = self.container(task) is not None
        return {n: self.as_given(word.text, in_container) for n, word in task.environment.items()}

    def _command(self, task: PlannedTask, python: str) -> tuple[list[str], dict[str, str]]:
        """The command, and the variables that it needs beyond the task's own."""
        folder, in_container = self.destination.folder, self.container(task) is not None
        if task.inline:
            code, values = inline_command(task.inline)
            real = {name: self.as_given(value, in_container) for name, value in values.items()}
            # With no mirror, what follows `/hf-local/` in the code is a Hub id.
            real |= {
                n: "" for n, v in real.items() if v == f"{MIRROR}/" and not self.destination.mirror
            }
            return ["bash", "-eo", "pipefail", "-c", code], real
        if task.step:
            return ["bash", f"{folder}/{paths.CODE}/{task.script}", *self.argv(task)], {}
        copied = task.own_script or self.script_copy(task) in self.destination.kept
        script = f"{folder}/{self.script_copy(task)}" if copied else task.script or ""
        return [*_interpreter(task, python), script, *self.argv(task)], {}

    def _staged(self, task: PlannedTask, container: Container) -> Container:
        folder, image = staging_folder(self), image_need(self, task)
        mounts = [f"{folder}:{folder}"] * any(need != image for need, _ in needs_of(self, task))
        name = f"{folder}/{image.mark}" if image else container.image
        return replace(container, image=name, mounts=(*container.mounts, *mounts))

    def job(self, task: PlannedTask) -> Job:
        """With its whole array, and waiting for nothing."""
        place, container, settings = self.destination, self.container(task), task.source.settings
        elsewhere = container is not None or place.ssh is not None
        python = self.recipe.profile.python if place.executor == "slurm" else None
        python = python or ("python3" if elsewhere else sys.executable)
        launched_in = self.recipe.layers.bases[0]
        command, values = self._command(task, python)
        scratch = {SCRATCH_VARIABLE: place.real(SCRATCH, container is not None)}
        if container and self.recipe.profile.offline:
            container = self._staged(task, container)
        listed = ["-r", f"{place.folder}/{self.requirements_copy(task)}"]
        return Job(
            name=task.name,
            title=f"{self.recipe.name}.{task.name}",
            folder=place.folder,
            attempt=place.attempt,
            command=command,
            environment=scratch | offline_environment(self, task) | self.environment(task) | values,
            config=task.source.slurm,
            layout=self._layout(task),
            workdir=place.scratch
            if elsewhere or not os.access(launched_in, os.X_OK)
            else launched_in,
            python=python,
            elements=Array.parse(task.source.slurm.array),
            secrets=frozenset(self.recipe.variables.kept),
            container=container,
            requirements=[*requirements_of(self, task), *(listed if settings.reqs_file else [])],
            group_writable=self.recipe.profile.group_writable,
        )

    def _edge(self, task: PlannedTask, before: PlannedTask) -> Edge:
        """A step that can start on an unfinished input judges that input itself."""
        written = {os.path.normpath(path) for _, path in before.paths(Writes)}
        feeds = any(os.path.normpath(path) in written for _, path in task.paths(Reads))
        tolerant = feeds and task.step is not None and task.step.options.starts_on_a_share
        return "afterany" if tolerant or self.recipe.pipeline.allow_to_fail else "afterok"

    def chain(self, elements: Mapping[str, Array] | None = None) -> list[Job]:
        """The jobs to submit, in order: of all tasks, or of those in `elements`."""
        chosen = [task for task in self.active if elements is None or task.name in elements]
        jobs = [self.job(task) for task in chosen]
        preflights = preflight_jobs(self, chosen, jobs)
        chain = list(preflights)
        for number, (task, job) in enumerate(zip(chosen, jobs, strict=True)):
            after: dict[str, Edge] = {check.name: "afterok" for check in preflights}
            if number:
                after[chosen[number - 1].name] = self._edge(task, chosen[number - 1])
            chain.append(
                replace(job, after=after, elements=(elements or {}).get(task.name, job.elements))
            )
        return chain


def _interpreter(task: PlannedTask, python: str) -> list[str]:
    if task.own_script and task.own_script.suffix not in (".py", ".sh"):
        with task.own_script.open("rb") as stream:
            if stream.read(2) == b"#!":
                return []
    return [python] if str(task.script).endswith(".py") else ["bash"]
