"""The command line. Each command is a module, imported only when it is used."""

import gc
import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module

from common.errors import StepError
from slurm_factory.errors import RefusedError, SiteError

from ..findings import CommandError
from .output import Output
from .parsers import parse_command

INTERRUPTED = 130


def _run(words: list[str], output: Output) -> int:
    try:
        name, arguments = parse_command(words)
        status: int = import_module(f".commands.{name}", __package__).run(arguments, output)
    except (CommandError, RefusedError, StepError) as error:
        output.error(str(error))
        return 2
    except BrokenPipeError:
        raise
    except (SiteError, OSError) as error:
        output.error(str(error))
        return 1
    return status


def main(argv: Sequence[str] | None = None) -> int:
    # Nearly all that it allocates lives to its end, so collecting often only costs time.
    gc.set_threshold(100_000)
    for name in ("stdout", "stderr"):
        # Python gives None for a stream that the shell has closed.
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, "w"))  # noqa: SIM115
    words = list(sys.argv[1:] if argv is None else argv)
    output = Output(as_json="--json" in words)
    # Also where the shell started us in the background, with Ctrl-C ignored.
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, signal.default_int_handler)
    try:
        try:
            return _run(words, output)
        finally:
            sys.stdout.flush()
    except OSError:
        # Its reader is gone, or its disk is full. Python would try to flush it again at the exit.
        for stream in (sys.stdout, sys.stderr):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        return 1
    except KeyboardInterrupt:
        return INTERRUPTED
