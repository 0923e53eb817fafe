"""Keep a job from running code that another user has changed while it waited in the queue.

Slurm keeps its own copy of the batch script, which nobody else can change. In a shared run, that
script holds the digest of all the code that the job will run from the run's folder.
"""

import hashlib
import os
import shlex
from collections.abc import Mapping

from . import paths
from .jobs import Job

_REFUSAL = "error[code-changed]: the run's code or scripts have changed since it was submitted"


def seal_of(job: Job, digests: Mapping[str, str]) -> str:
    """What the job's check must find. `digests` has the SHA-256 of the run's files, by name."""
    folders = (f"{paths.CODE}/", f"{paths.JOB_LIBRARY}/")
    names = [name for name in digests if name.startswith(folders) or name == job.paths.script]
    listing = "".join(f"{digests[name]}  {name}\n" for name in sorted(names, key=os.fsencode))
    return hashlib.sha256(os.fsencode(listing)).hexdigest()


def start_line(job: Job) -> str:
    """Shell code that starts the job's script. The script's arguments follow it."""
    start = f"exec bash {shlex.quote(f'{job.folder}/{job.paths.script}')}"
    if not job.seal:
        return start
    files = shlex.join([paths.CODE, paths.JOB_LIBRARY, job.paths.script])
    return (
        f"found=$(cd {shlex.quote(job.folder)} && find {files} ! -type d -print0 |\n"
        "    LC_ALL=C sort -z | xargs -0 sha256sum 2>&1 | sha256sum)\n"
        f'[ "$found" = "{job.seal}  -" ] || {{ echo "{_REFUSAL}" >&2; exit 1; }}\n'
        f"{start}"
    )
