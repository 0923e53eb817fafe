"""The only step with side effects: write a run's folder, and hand its jobs to an executor."""

import hashlib
import json
import os
import platform
import secrets
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from common.engines.flags import Flags
from common.engines.vllm.hint import SECRETS
from common.options.declaration import Content, Gate, Reads, Writes, options_marked
from common.steps.declaration import EngineStepOptions
from common.targets import revisions
from slurm_factory import paths
from slurm_factory.jobs import Job
from slurm_factory.local import visible_gpus
from slurm_factory.sbatch import sbatch_text
from slurm_factory.scripts import job_script

from .. import __version__
from . import on_end
from .destination import DEFAULT_JOB_DIR
from .handover import caller
from .plan import Plan
from .record import Attempt, Output, RunRecord, TaskRecord
from .run import Run
from .sharing import share_folder
from .snapshot import code_files, input_files, recipe_text
from .staging import staging_folder, weights_need
from .tasks import PlannedTask

# It reaches the jobs even if the recipe does not name it.
_HUB_TOKEN = "HF_TOKEN"
_END_BYTES = 2**24


def new_run_id() -> str:
    """Sorts by time."""
    now = datetime.now(UTC)
    return f"{now:%Y%m%d-%H%M%S}-{now.microsecond // 1000:03d}{secrets.token_hex(1)}"


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def _serve_flags(task: PlannedTask) -> list[str]:
    options = task.options
    if not isinstance(options, EngineStepOptions):
        return []
    ours = {
        "trust-remote-code": options.trust_remote_code,
        "tensor-parallel-size": options.ranks if options.ranks > 1 else None,
        "enable-expert-parallel": options.expert_parallel_size > 1,
    }
    own = Flags.parse(options.engine_flags if task.engine == "vllm" else [])
    return (own.without(SECRETS) | Flags.of(ours)).words


def _gates(task: PlannedTask) -> dict[str, object]:
    if task.options is None:
        return {}
    declared = options_marked(type(task.options), Gate)
    values = task.options.marked(Gate)
    return {name: value for name, value in values.items() if value != declared[name].field.default}


def _digests(plan: Plan, task: PlannedTask) -> dict[str, str]:
    """Of a large file, only its size and its two ends."""
    digests = {}
    for option, written in task.paths(Reads):
        path = written if written in task.local_inputs else plan.host_path(written)
        if (written in task.local_inputs or not plan.destination.ssh) and os.path.isfile(path):
            with suppress(OSError), open(path, "rb") as stream:
                digest, size = hashlib.sha256(stream.read(_END_BYTES)), os.path.getsize(path)
                stream.seek(max(size - _END_BYTES, _END_BYTES))
                digest.update(stream.read() + str(size).encode())
                digests[option.name] = digest.hexdigest()[:16]
    return digests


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
        gates=_gates(task),
        digests=_digests(plan, task),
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
        tasks=[task_record(plan, task) for task in plan.tasks],
    )


def new_run(plan: Plan) -> Run:
    """Nothing is written yet."""
    folder, ssh = Path(plan.destination.folder), plan.destination.ssh
    home = Path(DEFAULT_JOB_DIR, *folder.parts[-2:]).absolute() if ssh else folder
    return Run(home, run_record(plan), ssh)


def _revisions(run: Run, plan: Plan) -> dict[str, bytes]:
    """What is known of them at the launch. The first job that loads a model settles the rest."""
    folder, files = f"{paths.SCRATCH}/{revisions.FOLDER}", dict[str, bytes]()
    models = {plan.host_path(target.name) for target in plan.targets.values()}
    for need in (weights_need(plan, model) for model in models if model[:1] not in "/.~"):
        name = f"{paths.SCRATCH}/{revisions.file_name(need.name)}"
        files |= {f"{name}.asked": need.detail.encode()} if need.detail else {}
        if plan.recipe.profile.offline:
            staged = run.site.read("/", [f"{staging_folder(plan)}/{need.mark}"])
            files |= {name: staged.popitem()[1]} if staged else {}
    for source in {reused.run for reused in run.record.reused.values()}:
        files |= run.site.read(source, [f"{folder}/*"])
    return files


def create_folder(run: Run, plan: Plan) -> None:
    recipe = {paths.RECIPE: recipe_text(plan).encode()}
    if plain := plan.recipe.before_reuse:
        recipe[paths.RECIPE_BEFORE_REUSE] = recipe_text(plan, plain).encode()
    files = code_files(plan) | input_files(plan) | _revisions(run, plan) | recipe
    for folder in (os.path.dirname(run.folder), run.folder) if run.record.group_writable else ():
        share_folder(run.site, folder, True, plan.recipe.profile.group)
    run.site.write(run.folder, files, paths.FOLDERS)
    run.save()


def submit(run: Run, plan: Plan, jobs: Sequence[Job]) -> None:
    files = {paths.RECIPE: recipe_text(plan)}
    for job in jobs:
        files[job.paths.script] = job_script(job)
        if run.record.executor == "slurm":
            files[job.paths.sbatch] = sbatch_text(job)
    run.site.write(run.folder, {name: os.fsencode(text) for name, text in files.items()})
    tasks = {task.name: task for task in run.record.tasks}
    others = {job.name: TaskRecord(name=job.name) for job in jobs if job.name not in tasks}
    tasks |= others
    run.record.on_end = others.pop(on_end.NAME, None)
    run.record.preflight = list(others.values())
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
            gpus=job.config.gpus * has_gpus,
        )
        tasks[job.name].attempts.append(attempt)
        run.save()

    names = {_HUB_TOKEN, *plan.recipe.variables.kept} & set(os.environ)
    if jobs:
        run.executor.submit(jobs, {name: os.environ[name] for name in names}, record)
