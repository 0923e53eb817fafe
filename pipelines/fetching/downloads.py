"""Download weights, adapters, prompts and container images."""

import itertools
import json
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

from common.formats.atomic import publishing, remove_leftovers
from common.prompts.prompt_set import Prompt, PromptSet, Rejects
from slurm_factory.containers import import_uri

from ..findings import CommandError

_REPORTED_ROWS = 20_000


def _hub_downloads() -> ModuleType:
    try:
        from common.targets import download
    except ImportError:
        raise CommandError("fetch needs the whole install: run it without --only-group") from None
    return download


def fetch_weights(hub_id: str, revision: str | None, **place: Path | None) -> Path:
    """`place` is a `cache_dir` or a `local_dir`. The Hub's client shows progress, and resumes."""
    downloads = _hub_downloads()
    try:
        return Path(downloads.download(hub_id, revision, **place))
    # Its network errors have no common base, and differ between releases.
    except Exception as error:
        raise OSError(f"cannot fetch {hub_id}: {error}") from None


def fetch_adapter(hub_id: str, cache_dir: Path | None) -> Path:
    return Path(_hub_downloads().download_adapter(hub_id, cache_dir))


def _row(prompt: Prompt, column: str | None) -> bytes:
    """A row from which a job, which asks for the same `column`, reads the same prompt."""
    row = {"messages": prompt.messages, "category": prompt.category, **prompt.request}
    if column:
        row = {column: row}
    return json.dumps(row).encode() + b"\n"


def fetch_prompts(
    prompts: PromptSet, file: Path, max_broken_share: float, report: Callable[[str], None]
) -> None:
    """A stream has no seeking, so a second try reads past the rows that it already has."""
    partial, rejects, rows = file.with_suffix(".partial"), Rejects(), 0
    with partial.open("a+b") as stream:
        stream.seek(0)
        whole = [len(line) for line in stream if line.endswith(b"\n")]
        stream.truncate(sum(whole))
        rows = len(whole)
        for prompt in itertools.islice(prompts.read(rejects), rows, None):
            stream.write(_row(prompt, prompts.column))
            rows += 1
            if rows % _REPORTED_ROWS == 0:
                report(f"  {rows:,} rows")
    rejects.require_usable(str(prompts.source), rows, max_broken_share)
    partial.replace(file)
    report(f"  {rows:,} rows in all")


def fetch_image(image: str, runtime: str | None, file: Path) -> None:
    """Both programs show progress, and keep the layers that they have."""
    remove_leftovers(file)
    with publishing(file) as temporary:
        command = ["apptainer", "pull", str(temporary), import_uri(image, runtime)]
        if runtime == "pyxis":
            command = ["enroot", "import", "-o", str(temporary), import_uri(image, runtime)]
        if not shutil.which(command[0]):
            raise OSError(f"cannot fetch {image}: {command[0]} is not on PATH here")
        status = subprocess.call(command, stdout=sys.stderr)
        if status:
            raise OSError(f"cannot fetch {image}: {command[0]} exited with status {status}")
