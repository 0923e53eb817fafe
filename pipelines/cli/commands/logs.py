"""`logs`: print the logs of a run, or of one of its tasks."""

import codecs
import os
import re
from argparse import Namespace
from collections import defaultdict
from collections.abc import Iterator

from common.credentials import secret_values
from common.errors import did_you_mean
from slurm_factory import paths
from slurm_factory.arrays import Array
from slurm_factory.paths import JobPaths

from ...findings import CommandError
from ...runs.record import TaskRecord
from ...runs.run import Run, find_run
from ..output import Output
from ..render.follow import looks

_CHUNK = 4 * 2**20
_COLOUR = re.compile(r"\x1b\[[0-9;]*[mK]")


def _tasks(run: Run, name: str | None) -> list[TaskRecord]:
    """A task goes by its name, its number or its step."""
    tasks = run.record.preflight + run.record.tasks
    chosen = [
        t for t in tasks if name in (None, t.name, t.name.removeprefix("task_")) or name == t.step
    ]
    if not chosen:
        names = [task.name for task in tasks]
        hint = did_you_mean(str(name), names, f"its tasks are {', '.join(names)}")
        raise CommandError(f"the run has no task {name}; {hint}")
    return chosen


def _logs(task: TaskRecord, every_attempt: bool) -> Iterator[str]:
    attempts = list(task.deciding_attempts().items())
    if every_attempt:
        attempts = [(i, a) for a in task.attempts for i in Array.parse(a.elements).indices]
    return (JobPaths(task.name, attempt.number).log(index) for index, attempt in attempts)


class _Printer:
    """Prints what each log has gained since the last call."""

    def __init__(self, run: Run, logs: dict[str, str], output: Output) -> None:
        self._run, self._logs, self._output = run, logs, output
        self._offsets: dict[str, int] = defaultdict(int)
        self._decoders: dict[str, codecs.IncrementalDecoder] = defaultdict(
            lambda: codecs.getincrementaldecoder("utf-8")("replace")
        )
        self.last = ""

    def catch_up(self) -> None:
        site, folder = self._run.site, self._run.folder
        sizes = site.sizes(folder, [f"{paths.LOGS}/*"])
        for log, task in self._logs.items():
            while self._offsets[log] < sizes.get(log, 0):
                chunk = site.read_range(f"{folder}/{log}", self._offsets[log], _CHUNK)
                self._offsets[log] += len(chunk) or sizes[log]
                self._print(task, f"{folder}/{log}", self._decoders[log].decode(chunk))

    def _print(self, task: str, file: str, text: str) -> None:
        if self._output.as_json:
            self._output.data({"task": task, "file": file, "text": text})
        else:
            if file != self.last:
                self._output.say(f"==> {file} <==")
            # Colours only clutter, and a progress bar's returns could hide a line.
            text = _COLOUR.sub("", text).replace("\r\n", "\n").replace("\r", "\n")
            self._output.write(self._output.masked(text))
        self.last = file


def run(arguments: Namespace, output: Output) -> int:
    words = arguments.words
    if len(words) == 1 and not os.path.exists(words[0]) and "/" not in words[0]:
        words = [None, *words]
    name, task_name = [*words, None, None][:2]
    run = find_run(name)
    tasks = _tasks(run, task_name)
    logs = {log: task.name for task in tasks for log in _logs(task, arguments.all)}
    output.secrets |= secret_values()
    printer = _Printer(run, logs, output)
    printer.catch_up()
    if arguments.follow:
        for status in looks(run, output.say):
            printer.catch_up()
            if not any(job.paths.task in logs.values() for job in status.alive):
                break
    if not printer.last:
        output.say("no log yet")
    return 0
