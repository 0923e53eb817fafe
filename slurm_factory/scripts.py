"""The shell script of a job. Both executors run it, and so can a person."""

import re
import shlex
from collections.abc import Collection
from functools import cache
from pathlib import Path

from jinja2 import Environment, StrictUndefined, Template

from . import containers
from .arrays import Array
from .jobs import Job

LIBRARY = Path(__file__).with_name("element.sh")
REFERENCE = re.compile(r"<<env\.([A-Za-z_][A-Za-z0-9_]*)>>")


def quote(text: str, secrets: Collection[str] = ()) -> str:
    """One shell word that is `text`, with each secret read from the environment at run time."""
    pieces, at = [], 0
    for match in REFERENCE.finditer(text):
        if match[1] in secrets:
            if match.start() > at:
                pieces.append(shlex.quote(text[at : match.start()]))
            pieces.append(f'"${{{match[1]}:?is not set}}"')
            at = match.end()
    return "".join(pieces) + (shlex.quote(text[at:]) if text[at:] or not pieces else "")


def _lines(words: list[str], secrets: Collection[str] = ()) -> list[str]:
    """Quoted, with each flag and its value on a line."""
    lines: list[str] = []
    for before, word in zip(["", *words], words, strict=False):
        takes_value = re.fullmatch(r"-+\w[\w.-]*|.*bash", before) and not word.startswith("--")
        if takes_value:
            lines[-1] += " " + quote(word, secrets)
        else:
            lines.append(quote(word, secrets))
    return lines


def _srun(job: Job) -> list[str]:
    config = job.config
    nodes = 1 if job.layout == "one" else config.nodes
    return [
        f"--nodes={nodes}",
        f"--ntasks={nodes * job.processes_per_node}",
        f"--ntasks-per-node={job.processes_per_node}",
        # srun does not inherit this from sbatch in every release.
        *([f"--cpus-per-task={config.cpus_per_task}"] if config.cpus_per_task else []),
        "--kill-on-bad-exit=1",
        "--export=ALL",
        *containers.srun_flags(job),
        *config.srun_args,
    ]


@cache
def _template() -> Template:
    environment = Environment(
        undefined=StrictUndefined, trim_blocks=True, keep_trailing_newline=True, autoescape=False
    )
    environment.filters["quote"] = quote
    return environment.from_string(Path(__file__).with_name("job.sh.j2").read_text("utf-8"))


def _in_braces(run: range) -> str:
    if len(run) == 1:
        return str(run[0])
    return f"{{{run[0]}..{run[-1]}{f'..{run.step}' if run.step > 1 else ''}}}"


def job_script(job: Job) -> str:
    return _template().render(
        job=job,
        indices=map(_in_braces, Array.parse(job.config.array).runs()),
        srun=_lines(_srun(job)),
        container=_lines(containers.command_prefix(job)),
        command=_lines(job.command, job.secrets),
    )
