"""Write a run's folder and its record, and hand its jobs to an executor."""

import os
import platform
import secrets
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path

from common.targets import revisions
from slurm_factory import paths
from slurm_factory.jobs import Job
from slurm_factory.local import visible_gpus
from slurm_factory.sbatch import sbatch_text
from slurm_factory.scripts import job_script, library_files

from .. import __version__
from ..plan.destination import DEFAULT_JOB_DIR
from ..plan.plan import Plan
from ..plan.staging import weights_need
from .record import Attempt, RunRecord, TaskRecord
from .run import Run
from .snapshot import code_files, input_files, recipe_text
from .teams import caller, share_folder
from .work import task_records

# It reaches the jobs even if the recipe does not name it.
_HUB_TOKEN = "HF_TOKEN"


def new_run_id() -> str:
    """Sorts by time."""
    now = datetime.now(UTC)
    return f"{now:%Y%m%d-%H%M%S}-{now.microsecond // 1000:03d}{secrets.token_hex(1)}"


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def run_record(plan: Plan) -> RunRecord:
    recipe = plan.recipe
    resolved = recipe.resolved.plain()
    # As written, these are repeated in `recipe.yaml`.
    resolved["pipeline"].pop("global_vars", None)
    return RunRecord(
        job_name=recipe.name,
        created=_now(),
        owner=caller(plan.destination.ssh),
        group_writable=recipe.profile.group_writable,
        executor=plan.destination.executor,
        folder=plan.destination.folder,
        attempt=plan.destination.attempt,
        versions={"draftline": __version__, "python": platform.python_version()},
        recipe_file=recipe.file,
        recipe=resolved,
        site=recipe.site.plain(as_text=True),
        bases=recipe.layers.bases,
        variables=recipe.variables.read,
        tasks=task_records(plan),
    )


def new_run(plan: Plan) -> Run:
    """Nothing is written yet."""
    folder, ssh = Path(plan.destination.folder), plan.destination.ssh
    home = folder
    if ssh:
        home = Path(DEFAULT_JOB_DIR, *folder.parts[-2:]).absolute()
    return Run(home, run_record(plan), ssh)


def _revisions(run: Run, plan: Plan) -> dict[str, bytes]:
    """What is known of them at the launch. The first job that loads a model settles the rest."""
    folder, files = f"{paths.SCRATCH}/{revisions.FOLDER}", dict[str, bytes]()
    models = {plan.host_path(target.name) for target in plan.targets.values()}
    for need in (weights_need(plan, model) for model in models if model[:1] not in "/.~"):
        name = f"{paths.SCRATCH}/{revisions.file_name(need.name)}"
        if need.detail:
            files[f"{name}.asked"] = need.detail.encode()
        if plan.recipe.profile.offline:
            for commit in run.site.read("/", [f"{plan.staging_folder}/{need.mark}"]).values():
                files[name] = commit
    for source in {reused.run for reused in run.record.reused.values()}:
        files |= run.site.read(source, [f"{folder}/*"])
    return files


def create_folder(run: Run, plan: Plan) -> None:
    recipe = {paths.RECIPE: recipe_text(plan).encode()}
    plain = plan.recipe.before_reuse
    if plain:
        recipe[paths.RECIPE_BEFORE_REUSE] = recipe_text(plan, plain).encode()
    files = code_files(plan) | input_files(plan) | _revisions(run, plan) | recipe
    if run.record.group_writable:
        for folder in (os.path.dirname(run.folder), run.folder):
            share_folder(run.site, folder, True, plan.recipe.profile.group)
    run.site.write(run.folder, files, paths.FOLDERS)
    run.save()


def submit(run: Run, plan: Plan, jobs: Sequence[Job]) -> None:
    files = {paths.RECIPE: recipe_text(plan)}
    for job in jobs:
        files[job.paths.script] = job_script(job)
        if run.record.executor == "slurm":
            files[job.paths.sbatch] = sbatch_text(job)
    encoded = {name: os.fsencode(text) for name, text in files.items()}
    run.site.write(run.folder, encoded | library_files())
    tasks = {task.name: task for task in run.record.tasks}
    run.record.preflight, run.record.on_end = [], None
    for job in jobs:
        if job.name in tasks:
            continue
        helper = tasks[job.name] = TaskRecord(name=job.name)
        if job.follows_the_end:
            run.record.on_end = helper
        else:
            run.record.preflight.append(helper)
    user = caller(run.ssh)
    has_gpus = run.record.executor == "slurm" or bool(visible_gpus())
    run.save()

    def record(job: Job, job_id: str) -> None:
        attempt = Attempt(
            number=job.attempt,
            job_id=job_id,
            array=job.config.array,
            elements=str(job.elements),
            submitted=_now(),
            user=user,
            gpus=job.config.gpus if has_gpus else 0,
        )
        tasks[job.name].attempts.append(attempt)
        run.save()

    names = {_HUB_TOKEN, *plan.recipe.variables.kept} & set(os.environ)
    if jobs:
        run.executor.submit(jobs, {name: os.environ[name] for name in names}, record)
