"""The only step with side effects: write a run's folder, and hand its jobs to an executor."""

import json
import os
import platform
import secrets
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path

from common.engines.flags import Flags
from common.options.declaration import Content, Reads, Writes
from common.steps.bench.options import BenchOptions
from slurm_factory import paths
from slurm_factory.jobs import Job
from slurm_factory.sbatch import sbatch_text
from slurm_factory.scripts import job_script

from .. import __version__
from .destination import DEFAULT_JOB_DIR
from .plan import Plan
from .record import Attempt, Output, RunRecord, TaskRecord
from .run import Run
from .snapshot import code_files, input_files, recipe_text
from .tasks import PlannedTask

# It reaches the jobs even if the recipe does not name it.
_HUB_TOKEN = "HF_TOKEN"


def new_run_id() -> str:
    """Sorts by time."""
    now = datetime.now(UTC)
    return f"{now:%Y%m%d-%H%M%S}-{now.microsecond // 1000:03d}{secrets.token_hex(1)}"


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def _serve_flags(task: PlannedTask) -> list[str]:
    options = task.options
    if not isinstance(options, BenchOptions):
        return []
    flags = ["--trust-remote-code"] * options.trust_remote_code
    flags += [f"--tensor-parallel-size={options.ranks}"] * (options.ranks > 1)
    own = Flags.parse(options.engine_flags if options.engine == "vllm" else [])
    return flags + own.without(["speculative_config"]).words


def task_record(plan: Plan, task: PlannedTask) -> TaskRecord:
    def on_site(path: str) -> str:
        return os.path.normpath(plan.host_path(path))

    if task.options is None:
        content: dict[str, object] = {
            "script": task.script,
            "inline": task.inline,
            "args": [word.text for word in task.words],
        }
    else:
        engine = task.engine_flags.parsed.options
        paths_given = task.options.marked(Reads) | task.options.marked(Writes)
        content = task.options.marked(Content) | (engine.marked(Content) if engine else {})
        content |= {name: path and on_site(path) for name, path in paths_given.items()}
    return TaskRecord(
        name=task.name,
        step=task.step.step if task.step else None,
        script=task.script,
        skipped=task.skipped,
        shardable=bool(task.step and task.step.options.shardable),
        min_share=getattr(task.options, "min_share", None),
        gate=getattr(task.options, "min_acceptance_length", None),
        content=json.loads(json.dumps(content)),
        environment=plan.environment(task),
        reads=[on_site(path) for _, path in task.paths(Reads)],
        models=[
            on_site(path) for o, path in task.paths(Reads) if o.mark(Reads) == Reads(("model",))
        ],
        serve_flags=_serve_flags(task),
        writes=[
            Output(path=on_site(path), kind=mark.kind)
            for option, path in task.paths(Writes)
            if (mark := option.mark(Writes))
        ],
    )


def run_record(plan: Plan) -> RunRecord:
    recipe = plan.recipe
    resolved = recipe.resolved.plain()
    # As written, these are repeated in `recipe.yaml`.
    resolved["pipeline"].pop("global_vars", None)
    return RunRecord(
        job_name=recipe.name,
        created=_now(),
        executor=plan.destination.executor,
        folder=plan.destination.folder,
        attempt=plan.destination.attempt,
        versions={"draftline": __version__, "python": platform.python_version()},
        recipe_file=recipe.file,
        recipe=resolved,
        site=recipe.site.plain(as_text=True),
        bases=recipe.layers.bases,
        variables=recipe.variables.read,
        tasks=[task_record(plan, task) for task in plan.tasks],
    )


def new_run(plan: Plan) -> Run:
    """Nothing is written yet."""
    folder, ssh = Path(plan.destination.folder), plan.destination.ssh
    home = Path(DEFAULT_JOB_DIR, *folder.parts[-2:]).absolute() if ssh else folder
    return Run(home, run_record(plan), ssh)


def create_folder(run: Run, plan: Plan) -> None:
    recipe = {paths.RECIPE: recipe_text(plan).encode()}
    run.site.write(run.folder, code_files(plan) | input_files(plan) | recipe, paths.FOLDERS)
    run.save()


def submit(run: Run, plan: Plan, jobs: Sequence[Job]) -> None:
    files = {paths.RECIPE: recipe_text(plan)}
    for job in jobs:
        files[job.paths.script] = job_script(job)
        if run.record.executor == "slurm":
            files[job.paths.sbatch] = sbatch_text(job)
    run.site.write(run.folder, {name: os.fsencode(text) for name, text in files.items()})
    tasks = {task.name: task for task in run.record.tasks}
    run.record.preflight = [TaskRecord(name=job.name) for job in jobs if job.name not in tasks]
    tasks |= {check.name: check for check in run.record.preflight}
    run.save()

    def record(job: Job, job_id: str) -> None:
        attempt = Attempt(
            number=job.attempt,
            job_id=job_id,
            array=job.config.array,
            elements=str(job.elements),
            submitted=_now(),
        )
        tasks[job.name].attempts.append(attempt)
        run.save()

    names = {_HUB_TOKEN, *plan.recipe.variables.kept} & set(os.environ)
    if jobs:
        run.executor.submit(jobs, {name: os.environ[name] for name in names}, record)
