"""The mark by which one launcher at a time changes a run. It needs no file locks."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager

from slurm_factory import paths

from ..findings import CommandError
from .run import Run, open_run

# Its holder renews it for each job. Of a launcher on another machine, nothing else is known.
_STALE_MINUTES = 15


def _mark(run: Run) -> str:
    return f"{run.folder}/{paths.SUBMITTING}"


def _has_died(holder: str) -> bool:
    host, _, process = holder.rpartition(":")
    if host != socket.gethostname() or not process.isdecimal():
        return False
    try:
        os.kill(int(process), 0)
    except ProcessLookupError:
        return True
    except PermissionError:
        pass
    return False


def is_submitting(run: Run) -> bool:
    """Whether a launcher that is alive holds the mark."""
    fresh = ["find", _mark(run), "-maxdepth", "0", "-mmin", f"-{_STALE_MINUTES}"]
    if not run.site.run(fresh).output:
        return False
    return not _has_died(run.site.run(["readlink", _mark(run)]).output.strip())


def renew(run: Run) -> None:
    run.site.run(["touch", "-hc", _mark(run)])


def _take(run: Run) -> None:
    """A link is made in one step together with its text, and takes no room on a full disk."""
    link = ["ln", "-s", f"{socket.gethostname()}:{os.getpid()}", _mark(run)]
    # An earlier draftline's mark is a folder, into which `ln` would put the link.
    is_folder = not run.site.run(["test", "-d", _mark(run)]).status
    if not is_folder and not run.site.run(link).status:
        return
    if not is_submitting(run):
        run.site.run(["rm", "-rf", _mark(run)])
        # If nothing can be made there, `clean` must still work.
        if not (run.site.run(link).status and is_submitting(run)):
            return
    raise CommandError(
        f"another launcher is submitting {run.home}. If it has died, remove {_mark(run)}"
    )


@contextmanager
def submitting(run: Run, is_new: bool = False) -> Iterator[None]:
    """Shut out launchers on all machines, and any that has acted since this one looked."""
    _take(run)
    try:
        if not is_new and open_run(run.home).record.to_bytes() != run.record.to_bytes():
            raise CommandError(f"another launcher has just changed {run.home}")
        yield
    finally:
        run.site.run(["rm", "-f", _mark(run)])
