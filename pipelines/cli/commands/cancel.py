"""`cancel`: end all of a run's jobs. What they finished stays, and the run can be resumed."""

import time
from argparse import Namespace

from ...runs.run import find_run
from ...runs.status import read_status
from ..output import Output, command_line

_WAIT_SECONDS = 60


def run(arguments: Namespace, output: Output) -> int:
    run = find_run(next(iter(arguments.words), None))
    status = read_status(run)
    if not status.alive:
        output.say(f"{run.home} has no live job")
    else:
        run.executor.cancel(status.alive)
        deadline = time.monotonic() + _WAIT_SECONDS
        while (status := read_status(run)).alive and time.monotonic() < deadline:
            time.sleep(1)
        output.say(f"cancelled. To go on: {command_line('resume', str(run.home))}")
    output.data(status.to_json())
    return 0
