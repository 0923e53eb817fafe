"""The edge of every step: `python -m common.steps SCRIPT ARGUMENT...`."""

import errno
import gc
import os
import signal
import sys
from contextlib import ExitStack
from importlib import import_module
from types import ModuleType

from ..errors import RETRY_STATUS, StepError, StopRequestedError
from ..options.describe import help_text
from ..options.parser import parse_or_fail
from .engine import choose_engine, leading
from .job import Job, is_rank
from .ranks import become_ranks
from .table import SCRIPTS


def _load(name: str) -> ModuleType:
    """Searching torch's modules for garbage, on import and at exit, is 30% of a step's start."""
    gc.disable()
    try:
        return import_module(name, __package__)
    finally:
        gc.freeze()
        gc.enable()


def _run(job: Job, name: str, words: list[str], stack: ExitStack) -> None:
    script = SCRIPTS[name]
    if {"--help", "-h"} & set(words):
        print(help_text(script.options))
        return
    options = parse_or_fail(script.options, words, os.environ)
    # Progress bars fill a log with carriage returns.
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    job.progress.begin("loading")
    if "DRAFTLINE_UNDER_SRUN" in os.environ:
        # Slurm announces a preemption with TERM, to the step alone.
        signal.signal(signal.SIGTERM, lambda *_: job.request_stop())
    if options.layout == "per-gpu":
        if not is_rank(os.environ):
            node = _load(f".{script.step}.around")
            stack.enter_context(node.around(options, job, script.variant))
        become_ranks(job, [name, *words])
    script, options, engine = choose_engine(script, options)
    try:
        with leading(job, engine, [name, *words]) as own:
            _load(f".{script.step}.main").run(options, own, script.variant)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise StepError("disk-full", f"{error}. Free some space and resume.") from None


def main() -> int:
    job = Job.from_environment(os.environ)
    try:
        with ExitStack() as stack:
            _run(job, sys.argv[1], sys.argv[2:], stack)
    except StepError as error:
        if error.exit_status == RETRY_STATUS:
            job.note_retry()
        rank = f"[rank{os.environ['RANK']}]: " if is_rank(os.environ) else ""
        level = "note" if isinstance(error, StopRequestedError) else "error"
        print(f"{rank}{level}[{error.code}]: {error}", file=sys.stderr)
        return error.exit_status
    except KeyboardInterrupt:
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())
