"""`status`: the state of a run's tasks."""

from argparse import Namespace

from ...report.notes import status_json
from ...runs.run import find_run
from ...runs.status import read_status
from ..output import Output
from ..render.ending import show_ending
from ..render.follow import see_through
from ..render.tables import status_table, task_line


def run(arguments: Namespace, output: Output) -> int:
    run = find_run(next(iter(arguments.words), None))
    output.say(f"run: {run.home}")
    if arguments.watch:
        return see_through(run, output, detach=False)
    status = read_status(run)
    if output.is_terminal:
        output.console.print(status_table(status))
    else:
        output.say("\n".join(map(task_line, status.preflight + status.tasks)))
    if status.ended:
        show_ending(status, output)
    elif status.state in ("submitting", "elsewhere"):
        output.say(f"\n{run.record.job_name}: {status.state}", "bold")
    output.data(status_json(status))
    return status.exit_status
