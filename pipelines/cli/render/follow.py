"""Follow a run to its end: a live table on a terminal, and plain lines elsewhere."""

import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from slurm_factory import paths
from slurm_factory.errors import NoAnswerError, SiteError

from ...report.notes import status_json
from ...runs.run import Run
from ...runs.status import RunStatus, read_status
from ..output import Output, command_line
from .ending import show_ending
from .tables import status_table, task_line

_LINE_SECONDS = 30
_LONGEST_OUTAGE_SECONDS, _LONGEST_FAULT_SECONDS = 3600, 15


def looks(run: Run, say: Callable[[str], None] = print) -> Iterator[RunStatus]:
    """Until the run ends. The pause grows while nothing changes, to spare the controller."""
    pause, states = 0.5, None
    silent_since = None
    while True:
        try:
            status = read_status(run)
        except SiteError as error:
            if silent_since is None:
                silent_since = time.monotonic()
                say(f"{error}. The jobs go on; waiting for an answer")
            patience = _LONGEST_FAULT_SECONDS
            if isinstance(error, NoAnswerError):
                patience = _LONGEST_OUTAGE_SECONDS
            if time.monotonic() - silent_since > patience:
                raise
        else:
            yield status
            if status.ended or status.state == "elsewhere":
                return
            if status.is_submitting:
                run.reload()
            now = [task.state for task in status.tasks]
            if now != states:
                pause = 0.5
            silent_since, states = None, now
        pause = min(pause * 1.2, run.executor.poll_seconds)
        time.sleep(pause)


def _plain_lines(output: Output) -> Callable[[RunStatus], None]:
    said: dict[str, tuple[str, str, float]] = {}

    def show(status: RunStatus) -> None:
        for task in status.preflight + status.tasks:
            state, line, at = said.get(task.record.name, ("", "", 0.0))
            moved_on = task_line(task) != line and time.monotonic() - at > _LINE_SECONDS
            if task.state != state or moved_on:
                said[task.record.name] = (task.state, task_line(task), time.monotonic())
                output.say(f"{time.strftime('%H:%M:%S')} {task_line(task)}")

    return show


def follow(run: Run, output: Output) -> RunStatus:
    if output.is_terminal:
        from rich.live import Live

        with Live(console=output.console, auto_refresh=False) as live:
            for status in looks(run, output.say):
                live.update(status_table(status), refresh=True)
    else:
        show = _plain_lines(output)
        for status in looks(run, output.say):
            show(status)
    return status


def see_through(run: Run, output: Output, detach: bool) -> int:
    if detach:
        output.say(f"to follow it: {command_line('status', str(run.home), '--watch')}")
        status = next(looks(run, output.say))
    else:
        status = follow(run, output)
    if status.ended and not detach:
        show_ending(status, output)
    output.data(status_json(status))
    if detach:
        return 0
    return status.exit_status


@contextmanager
def stopping_on_interrupt(run: Run, output: Output) -> Iterator[None]:
    """Ctrl-C stops a local run. Jobs on a cluster keep their place in the queue."""
    try:
        yield
    except KeyboardInterrupt:
        resume = command_line("resume", str(run.home))
        if not (run.home / paths.RECORD).exists():
            raise
        if run.site.sizes(run.folder, [paths.withdrawn(run.record.attempt)]):
            output.say(f"\nthe submission was withdrawn, and no job is left. To go on: {resume}")
        elif run.record.executor == "local":
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            run.executor.cancel(read_status(run).alive)
            output.say(f"\nstopped. To go on: {resume}")
        else:
            output.say(f"\nthe jobs go on. To end them: {command_line('cancel', str(run.home))}")
        if output.as_json:
            output.data(read_status(run).to_json())
        raise
