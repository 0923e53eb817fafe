"""`clean`: say what a run's bulky output takes, ask, and free it."""

from argparse import Namespace
from dataclasses import asdict

from ...findings import CommandError
from ...runs.cancelling import require_here
from ...runs.cleaning import free, plan_cleaning
from ...runs.run import find_run
from ...runs.status import read_status
from ...runs.submitting import submitting
from ..output import Output


def run(arguments: Namespace, output: Output) -> int:
    run = find_run(next(iter(arguments.words), None))
    output.say(f"run: {run.home}")
    with run.locked():
        run.reload()
        status = read_status(run)
        require_here(status)
        if not status.ended:
            raise CommandError("the run has not ended; wait for it, or cancel it")
        items = plan_cleaning(status, arguments.keep_conversations)
        for item in items:
            fate = "goes"
            if item.spared:
                fate = f"stays: {item.spared}"
            output.say(f"{item.gb:10,.3f} GB  {item.what}, {item.folder}, {fate}")
        going = [item for item in items if not item.spared]
        total = sum(item.gb for item in going)
        if going and status.state in ("failed", "cancelled"):
            output.say("the run is unfinished, and cannot be resumed after this", "yellow")
        if going and not arguments.yes:
            output.confirm(f"Delete {total:,.3f} GB?", undone="deleted")
        with submitting(run):
            # A run may have begun to read one of them while the question stood.
            still = {
                i.folder
                for i in plan_cleaning(status, arguments.keep_conversations)
                if not i.spared
            }
            going = [item for item in going if item.folder in still]
            if going:
                free(run, going)
    total = sum(item.gb for item in going)
    output.say(f"freed {total:,.3f} GB" if going else "there is nothing to free")
    output.data({"run": str(run.home), "freed_gb": total, "items": list(map(asdict, items))})
    return 0
