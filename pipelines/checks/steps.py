"""Each task's script, and its arguments through the step's own parser."""

import os
from collections.abc import Iterator

from common.engines.table import ENGINES
from common.errors import did_you_mean
from common.options.parser import parse
from common.steps.table import SCRIPTS

from ..findings import Finding
from ..runs.plan import Plan
from ..runs.tasks import PlannedTask


def script_or_inline(task: PlannedTask, _: Plan) -> Iterator[Finding]:
    node, at = task.source.node, task.source.place_of
    if node.get("inline") and (node.get("script") or node.get("args")):
        other = "script" if node.get("script") else "args"
        message = f"{task.name} has both inline and {other}"
        yield Finding.error("script-or-inline", message, at("inline"), "keep one of them")
    elif not node.get("inline") and not task.script:
        message = f"{task.name} has neither a script nor an inline command"
        yield Finding.error("script-or-inline", message, at("script"), "add script: or inline:")
    elif (inline := node.get("inline")) and not task.inline:
        message = f"the inline command of {task.name} must be one string"
        yield Finding.error("bad-value", message, inline.at, "write it after `inline: |`")


def script_exists(task: PlannedTask, plan: Plan) -> Iterator[Finding]:
    """An absolute path may exist only in the container, or on the remote site."""
    if not task.script or task.step or task.own_script:
        return
    if plan.script_copy(task) in plan.destination.kept:
        return
    if not (os.path.isabs(task.script) and (plan.destination.ssh or plan.container(task))):
        fix = "name one of our scripts, or a file relative to this folder or to the recipe"
        yield Finding.error(
            "missing-script",
            f"the script {task.script} does not exist",
            task.source.place_of("script"),
            did_you_mean(task.script, SCRIPTS, fix),
        )


def arguments_parse(task: PlannedTask, _: Plan) -> Iterator[Finding]:
    for problem in task.parsed.problems:
        message = f"{task.name}: {problem.message}"
        yield Finding.error(problem.code, message, task.place_of(problem.source), problem.fix)


def engine_flags_parse(task: PlannedTask, _: Plan) -> Iterator[Finding]:
    if task.engine:
        engine, words = ENGINES[task.engine], [task.words[at] for at in task.parsed.engine_words]
        for problem in parse(engine.options, [word.text for word in words], {}).problems:
            at = (
                words[problem.source].at if isinstance(problem.source, int) else task.place_of(None)
            )
            yield Finding.error(
                problem.code, f"{engine.name} engine: {problem.message}", at, problem.fix
            )


def requirements_exist(task: PlannedTask, plan: Plan) -> Iterator[Finding]:
    name = task.source.settings.reqs_file
    kept = plan.requirements_copy(task) in plan.destination.kept
    if name and not kept and not plan.requirements_file(task):
        fix = "name a file relative to this folder or to the recipe"
        at = task.source.place_of("reqs_file")
        yield Finding.error("missing-file", f"the reqs_file {name} does not exist", at, fix)
