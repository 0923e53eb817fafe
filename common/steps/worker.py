"""The frame of a worker: a process that does for a command what needs torch.

Its argument is its options as JSON. Each line of its output is a JSON object with an `event`.
"""

import json
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from typing import TextIO

from ..errors import StepError

Report = Callable[..., None]
"""Sends an event: its name, and then its facts by keyword."""


def _report(stream: TextIO, event: str, **facts: object) -> None:
    print(json.dumps({"event": event, **facts}), file=stream, flush=True)


def serve(work: Callable[[str, Report], None]) -> int:
    """Run `work` on the process's argument, and give the exit status."""
    report = partial(_report, sys.stdout)
    try:
        with redirect_stdout(sys.stderr):
            work(sys.argv[1], report)
    except StepError as error:
        report("error", message=str(error), is_fatal=True)
        return 1
    except (KeyboardInterrupt, BrokenPipeError):
        return 130
    return 0
