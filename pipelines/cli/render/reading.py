"""Read a run's files through, and say how far that has come."""

import time

from ...runs.audit import Inventory, read_through
from ..output import Output

_LINE_SECONDS = 5


def read_aloud(inventory: Inventory, output: Output) -> None:
    total, said = inventory.total_bytes, time.monotonic()

    def report(done: int) -> None:
        nonlocal said
        if time.monotonic() - said > _LINE_SECONDS:
            said = time.monotonic()
            output.say(f"read {done / 1e9:,.1f} of {total / 1e9:,.1f} GB ({done / total:.0%})")

    read_through(inventory, report=report)
