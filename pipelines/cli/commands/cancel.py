"""`cancel`: end all of a run's jobs. What they finished stays, and the run can be resumed."""

from argparse import Namespace

from ...runs.cancelling import cancel
from ...runs.run import find_run
from ..output import Output, command_line


def run(arguments: Namespace, output: Output) -> int:
    run = find_run(next(iter(arguments.words), None))
    status, was_alive = cancel(run)
    if was_alive:
        output.say(f"cancelled. To go on: {command_line('resume', str(run.home))}")
    else:
        output.say(f"{run.home} has no live job")
    output.data(status.to_json())
    return 0
