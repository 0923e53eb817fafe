"""What a user has agreed to run, of a run that others can write.

The agreement lies in the user's own state folder, where nobody else can change it.
"""

import difflib
import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from slurm_factory import paths
from slurm_factory.scripts import library_files

from ..plan.destination import is_under
from .run import Run, state_folder
from .snapshot import own_code
from .teams import PERSONAL, is_open_to_others, sharing

_VERSION = 1
_SETTINGS = f"{paths.RECORD} (settings)"
_CODE = (paths.CODE, paths.JOB_LIBRARY)
_DEEPEST = 32
_SHOWN_LINES_OF_CODE = 400


def digests_of(files: Mapping[str, bytes]) -> dict[str, str]:
    return {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}


@dataclass(frozen=True)
class Agreement:
    """All in a run that decides what is run as its user."""

    texts: dict[str, str] = field(default_factory=dict)
    """Its recipes and its settings."""
    code: dict[str, str] = field(default_factory=dict)
    """The SHA-256 of each file of its code."""

    @property
    def digest(self) -> str:
        return hashlib.sha256(json.dumps([self.texts, self.code]).encode()).hexdigest()[:16]


@dataclass(frozen=True)
class Inspection:
    content: Agreement
    changes: list[str] = field(default_factory=list)
    """What the user has not agreed to, as the lines of a diff."""
    is_handover: bool = False
    """Whether it is another's run, to which the user has never agreed."""


def texts_of(run: Run, recipes: Mapping[str, str]) -> dict[str, str]:
    record = run.record
    settings = {
        "executor": record.executor,
        "profile": {key: value for key, value in record.site.items() if key not in PERSONAL},
        "folders": record.bases,
        "variables": record.variables,
        "renames": [path for path in record.set_aside if not is_under(path, run.folder)],
        "models": sorted({model for task in record.tasks for model in task.models}),
        "trust_remote_code": any("--trust-remote-code" in t.serve_flags for t in record.tasks),
    }
    return {**recipes, _SETTINGS: json.dumps(settings, indent=2, sort_keys=True)}


def _agreement_file(run: Run) -> Path:
    return state_folder() / "agreed" / f"{os.path.basename(run.folder)}.json"


def _agreed(run: Run) -> Agreement | None:
    with suppress(OSError, ValueError, KeyError):
        stored = json.loads(_agreement_file(run).read_bytes())
        return Agreement(stored["texts"], stored["code"])
    return None


def agree(run: Run, content: Agreement) -> None:
    """Without a state folder that can be written, the user is only asked again."""
    file = _agreement_file(run)
    with suppress(OSError), sharing(False):
        file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        file.write_text(json.dumps({"version": _VERSION} | vars(content)))


def is_shared(run: Run) -> bool:
    """Whether anyone else can have changed what the run would run."""
    if run.record.group_writable or is_open_to_others(run.ssh, [run.folder], 0):
        return True
    names = (paths.RECORD, paths.RECIPE, paths.RECIPE_BEFORE_REUSE, paths.CODE, paths.JOBS)
    return is_open_to_others(run.ssh, [f"{run.folder}/{name}" for name in names], _DEEPEST)


def _code_of(run: Run) -> dict[str, bytes]:
    """Without bytecode, which a resume deletes."""
    found = run.site.walk([f"{run.folder}/{name}" for name in _CODE], _DEEPEST)
    names = [path.removeprefix(f"{run.folder}/") for path in sorted(found)]
    return run.site.read(run.folder, [name for name in names if "/__pycache__/" not in name])


def _diff(name: str, before: str, after: str) -> list[str]:
    lines = before.splitlines(), after.splitlines()
    return list(difflib.unified_diff(*lines, f"{name}, as you know it", name, lineterm=""))


def _code_changes(run: Run, code: dict[str, bytes], agreed: Agreement) -> Iterator[str]:
    """Each file that is neither agreed nor this draftline's own, as a diff from the latter."""
    ours, digests, room = own_code(), digests_of(code), _SHOWN_LINES_OF_CODE
    for name in sorted(code.keys() - library_files().keys()):
        if digests[name] == agreed.code.get(name) or code[name] == ours.get(name):
            continue
        texts = (each.decode(errors="replace") for each in (ours.get(name, b""), code[name]))
        lines = _diff(name, *texts)
        if lines and len(lines) <= room:
            room -= len(lines)
            yield from lines
        else:
            yield f"{run.folder}/{name} differs, and is not shown here: read it there"


def inspect(run: Run, with_code: bool) -> Inspection:
    """Compare the run with what its user last agreed to. `with_code` is to run its own code."""
    texts, code = texts_of(run, run.recipes), {}
    if with_code:
        code = _code_of(run)
    agreed = _agreed(run)
    known = agreed or Agreement()
    content = Agreement(texts, digests_of(code) if with_code else known.code)
    if not is_shared(run):
        return Inspection(content)
    changes = []
    for name, text in texts.items():
        changes += _diff(name, known.texts.get(name, ""), text)
    changes += _code_changes(run, code, known)
    is_anothers = bool(run.site.run(["test", "-O", run.folder]).status)
    return Inspection(content, changes, is_anothers and agreed is None)
