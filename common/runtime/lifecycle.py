"""How a step's process begins and ends: its signals, its last message and its exit status."""

import errno
import os
import signal
import sys
from collections.abc import Callable

from ..errors import RETRY_STATUS, StepError, StopRequestedError
from .context import JobContext, is_rank

_INTERRUPTED = 130


def step_command(argv: list[str]) -> list[str]:
    """The command that runs this step again. `argv` is its entry script, and its arguments."""
    return [sys.executable, "-P", "-m", "common.steps", *argv]


def begin_step(job: JobContext) -> None:
    """Report that the step is loading, and have a preemption ask it to stop."""
    # Progress bars fill a log with carriage returns.
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    job.progress.begin("loading")
    if "DRAFTLINE_UNDER_SRUN" in os.environ:
        # Slurm announces a preemption with TERM, to the step alone.
        signal.signal(signal.SIGTERM, lambda *_: job.request_stop())


def _report(job: JobContext, error: StepError) -> int:
    if error.exit_status == RETRY_STATUS:
        job.note_retry()
    rank = ""
    if is_rank(os.environ):
        rank = f"[rank{os.environ['RANK']}]: "
    level = "error"
    if isinstance(error, StopRequestedError):
        level = "note"
    print(f"{rank}{level}[{error.code}]: {error}", file=sys.stderr)
    return error.exit_status


def exit_status_of(job: JobContext, work: Callable[[], None]) -> int:
    """Do `work`. An expected failure is printed here, once and without a traceback."""
    try:
        work()
    except StepError as error:
        return _report(job, error)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        return _report(job, StepError("disk-full", f"{error}. Free some space and resume."))
    except KeyboardInterrupt:
        return _INTERRUPTED
    finally:
        job.progress.end()
    return 0
