"""The processes of one test's run, found by its own folder in their command lines."""

import contextlib
import os
import signal
from pathlib import Path


def processes_of(run, containing=""):
    found = []
    for entry in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            command = (entry / "cmdline").read_bytes().decode(errors="replace")
            ours = str(run) in command or str(run).encode() in (entry / "environ").read_bytes()
            if ours and containing in command:
                found.append(int(entry.name))
    return found


def kill(pids):
    for pid in sorted(pids):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
