"""Show a recipe's findings and its chain, as text or as JSON."""

import shlex
from typing import Any

from slurm_factory.jobs import Job
from slurm_factory.sbatch import sbatch_text
from slurm_factory.scripts import job_script

from ..findings import Finding
from ..review import Review
from ..runs.plan import Plan
from ..runs.tasks import PlannedTask
from .output import Output


def show_findings(findings: list[Finding], output: Output) -> None:
    for finding in findings:
        colour = "red" if finding.severity == "error" else "yellow"
        output.say(f"{finding.severity}[{finding.code}]: {finding.message}", f"bold {colour}")
        output.say(f"  {finding.at.file}:{finding.at.line}", "cyan")
        if finding.at.source:
            output.say(f"  {finding.at.line:3} │ {finding.at.source[:200]}")
        if finding.fix:
            output.say(f"  fix: {finding.fix}")
        output.say()


def _dependency(job: Job) -> str | None:
    return ",".join(f"{edge}:{name}" for name, edge in reversed(job.after.items())) or None


def _resources(job: Job) -> str:
    config = job.config
    said = [
        f"array {job.elements}",
        f"{config.nodes} × {config.gpus_per_node or 0} GPUs",
        config.time,
    ]
    said += [job.container.image] if job.container else []
    return ", ".join(said + list(filter(None, [_dependency(job)])))


def show_chain(plan: Plan, jobs: list[Job], output: Output, verbose: bool = False) -> None:
    place, tasks = plan.destination, {task.name: task for task in plan.tasks}
    where = "this machine" if place.executor == "local" else "Slurm"
    where += f" at {place.ssh.host}" if place.ssh else ""
    output.say(f"{plan.recipe.name}: {len(jobs)} jobs for {where}, in {place.folder}", "bold")
    for job in jobs:
        output.say(f"\n{job.name}: {_resources(job)}", "bold")
        if task := tasks.get(job.name):
            variables = [f"{name}={shlex.quote(v)}" for name, v in plan.environment(task).items()]
            command = [task.script, *plan.argv(task)] if task.script else []
            said = shlex.join(command) or "".join(task.inline or ())
            output.say("".join(f"  {line}\n" for line in [*variables, said]).rstrip())
        if verbose and place.executor == "slurm":
            output.say(f"\n--- {job.paths.sbatch}\n{sbatch_text(job)}")
        if verbose:
            output.say(f"\n--- {job.paths.script}\n{job_script(job)}")
    if skipped := [task.name for task in plan.tasks if task.skipped]:
        output.say(f"\nskipped: {', '.join(skipped)}")
    output.say()


def _job_json(plan: Plan, job: Job) -> dict[str, Any]:
    return {
        "name": job.name,
        "array": str(job.elements),
        "dependency": _dependency(job),
        "sbatch": sbatch_text(job) if plan.destination.executor == "slurm" else None,
        "job_script": job_script(job),
    }


def _task_json(plan: Plan, task: PlannedTask, job: Job) -> dict[str, Any]:
    return _job_json(plan, job) | {
        "script": task.script,
        "argv": plan.argv(task) if task.script else job.command,
        "env": plan.environment(task),
        "skip": task.skipped,
    }


def review_json(review: Review) -> dict[str, Any]:
    findings = [
        {
            "severity": finding.severity,
            "code": finding.code,
            "file": finding.at.file,
            "line": finding.at.line,
            "message": finding.message,
            "fix": finding.fix,
        }
        for finding in review.findings
    ]
    said = {"recipe": review.file, "ok": review.ok, "findings": findings, "tasks": []}
    if (plan := review.plan) is None:
        return said
    jobs = {job.name: job for job in plan.chain()}
    tasks = [
        _task_json(plan, task, plan.job(task) if task.skipped else jobs.pop(task.name))
        for task in plan.tasks
    ]
    return said | {
        "tasks": tasks,
        "preflight": [_job_json(plan, job) for job in jobs.values()],
        "executor": plan.destination.executor,
    }


def show_review(review: Review, output: Output, chain: bool, verbose: bool = False) -> None:
    if output.as_json:
        output.data(review_json(review))
        return
    if review.plan and chain:
        show_chain(review.plan, review.plan.chain(), output, verbose)
    show_findings(review.findings, output)
    errors = sum(finding.severity == "error" for finding in review.findings)
    counts = (("error", errors), ("warning", len(review.findings) - errors))
    said = ", ".join(f"{count} {name}{'s' * (count != 1)}" for name, count in counts if count)
    output.say(f"{review.file}: {said or 'no findings'}", "bold green" if review.ok else "bold red")
