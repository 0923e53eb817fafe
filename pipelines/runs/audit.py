"""Compare a run's stored files with what its steps wrote, and name those that are not whole."""

import fnmatch
import json
import os
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from common.formats import checksums, held_out, manifest, parts, prepared, results
from common.formats.names import CHECKPOINT_STATE, CHECKPOINT_TENSORS, CHECKPOINTS, METRICS
from slurm_factory import paths
from slurm_factory.errors import SiteError

from ..plan.destination import is_under
from .record import OutputFolder, TaskRecord
from .run import Run

MISSING = "is missing"
PROMPTS = "prompts"
"""The kind of a task's prepared prompts, beside the kinds of its own outputs."""
_PART_KINDS: tuple[manifest.Kind, ...] = ("conversations", "hidden-states", "benchmark")
_BATCH_FILES, _BATCH_BYTES = 200, 2**32


@dataclass(frozen=True)
class StoredFile:
    """A file that a task has written. It has a `fault` once it is known not to be whole."""

    task: str
    output: OutputFolder
    path: str
    checksum: str | None = None
    part: int | None = None
    fault: str = ""

    def __str__(self) -> str:
        return f"{self.path} {self.fault}"


@dataclass
class Inventory:
    """The files that a run should have, as its manifests, receipts and checkpoints list them.

    A `brief` one reads no receipt and no checkpoint, and so is quick enough for `status`.
    """

    run: Run
    brief: bool
    sizes: dict[str, int] = field(default_factory=dict)
    files: list[StoredFile] = field(default_factory=list)

    @property
    def faults(self) -> list[StoredFile]:
        return [file for file in self.files if file.fault]

    @property
    def total_bytes(self) -> int:
        return sum(self.sizes[file.path] for file in self.files if not file.fault)

    def _expect(self, file: StoredFile, name: str, checksum: str | None = None) -> None:
        path, fault = f"{file.path}/{name}", MISSING
        if path in self.sizes:
            fault = checksums.size_fault(self.sizes[path], checksum)
        self.files.append(replace(file, path=path, checksum=checksum, fault=fault))

    def _sealed(
        self, file: StoredFile, name: str, found: dict[str, bytes]
    ) -> dict[str, Any] | None:
        """The fields of a small JSON file. If it is not whole, that is noted."""
        path, fault = f"{file.path}/{name}", MISSING
        if path in found:
            try:
                return checksums.unsealed(json.loads(found[path]))
            except ValueError as error:
                fault = f"is damaged: {error}"
        self.files.append(replace(file, path=path, fault=fault))
        return None

    def _names_in(self, folder: str) -> list[str]:
        """Of the files and folders that lie directly in `folder`."""
        inside = (path.removeprefix(f"{folder}/") for path in self.sizes)
        return sorted({name.partition("/")[0] for name in inside if name[0] not in "/."})

    def _read(self, folder: StoredFile, *patterns: str) -> dict[str, bytes]:
        return self.run.site.read("/", [f"{folder.path}/{pattern}" for pattern in patterns])

    def _add_parts(self, folder: StoredFile, kind: manifest.Kind) -> None:
        present = parts.part_numbers(self._names_in(folder.path))
        receipts = parts.receipt_numbers(self._names_in(f"{folder.path}/{manifest.RECEIPTS}"))
        finished = parts.finished_parts(self._read(folder, parts.FINISHED_FILES).values())
        found = {}
        if not self.brief:
            found = self._read(folder, f"{manifest.RECEIPTS}/*", manifest.ADDITION_FILES)
            for name in fnmatch.filter(self._names_in(folder.path), manifest.ADDITION_FILES):
                self._sealed(folder, name, found)
        for number in sorted({*present, *receipts, *finished}):
            own, name = replace(folder, part=number), parts.part_name(kind, number)
            if self.brief or f"{folder.path}/{name}" not in self.sizes:
                self._expect(own, name)
                continue
            receipt = self._sealed(own, parts.receipt_name(number), found)
            if receipt is not None:
                self._expect(own, name, receipt.get("checksum"))

    def _add_checkpoints(self, folder: StoredFile) -> None:
        steps = [f"{CHECKPOINTS}/{name}" for name in self._names_in(f"{folder.path}/{CHECKPOINTS}")]
        found = self._read(folder, *(f"{step}/{CHECKPOINT_STATE}" for step in steps))
        for step in steps:
            state = self._sealed(folder, f"{step}/{CHECKPOINT_STATE}", found) or {}
            for name in CHECKPOINT_TENSORS:
                self._expect(folder, f"{step}/{name}", state.get("checksums", {}).get(name))

    def _add_training(self, folder: StoredFile, has_succeeded: bool) -> None:
        if self.brief:
            return
        self._add_checkpoints(folder)
        if has_succeeded:
            self._expect(folder, METRICS)
            found = self._read(folder, held_out.FILE)
            self._sealed(folder, held_out.FILE, found)
        for name in fnmatch.filter(self._names_in(folder.path), "tokens-*"):
            tokens = replace(folder, path=f"{folder.path}/{name}")
            self._sealed(tokens, manifest.FILE, self._read(tokens, manifest.FILE))
            self._add_parts(tokens, "hidden-states")

    def _add_draft(self, folder: StoredFile, stored: dict[str, Any]) -> None:
        written = stored.get("facts", {}).get("checksums")
        if not written:
            weights = fnmatch.filter(self._names_in(folder.path), "*.safetensors")
            written = dict.fromkeys(["config.json", *(weights or ["model.safetensors"])])
        for name, checksum in written.items():
            # People edit a config for their engine. That is for `verify` to tell, and no loss.
            if self.brief and name.endswith("config.json"):
                checksum = None
            self._expect(folder, name, checksum)

    def _add_prompts(self, folder: StoredFile) -> None:
        found = self._read(folder, prepared.SUMMARY_FILES)
        for name in sorted(map(os.path.basename, found)):
            summary = self._sealed(folder, name, found) or {}
            for file, checksum in summary.get("checksums", {}).items():
                self._expect(folder, file, checksum)

    def add(self, task: str, output: OutputFolder, has_succeeded: bool) -> None:
        folder, names = StoredFile(task, output, output.path), self._names_in(output.path)
        if output.kind == PROMPTS:
            self._add_prompts(folder)
            return
        has_begun = not {manifest.FILE, manifest.RECEIPTS, CHECKPOINTS}.isdisjoint(names)
        if not (has_begun or has_succeeded):
            return
        stored = self._sealed(folder, manifest.FILE, self._read(folder, manifest.FILE))
        if output.kind in _PART_KINDS:
            self._add_parts(folder, output.kind)
        if output.kind == "benchmark" and has_succeeded:
            self._expect(folder, results.FILE)
        elif output.kind == "training":
            self._add_training(folder, has_succeeded)
        elif output.kind == "draft" and stored:
            self._add_draft(folder, stored)


def _outputs(run: Run, task: TaskRecord, brief: bool) -> list[OutputFolder]:
    """All that is to be there: not what `clean` has freed."""
    outputs = [output for output in task.writes if output.kind in manifest.VERSIONS]
    if not brief:
        folder = f"{run.folder}/{paths.SCRATCH}/{prepared.FOLDER}/{task.name}"
        outputs.append(OutputFolder(path=folder, kind=PROMPTS))
    cleaned = run.record.cleaned
    return [each for each in outputs if not any(is_under(each.path, gone) for gone in cleaned)]


def inventory(
    run: Run, tasks: Collection[TaskRecord], succeeded: Collection[str], brief: bool = False
) -> Inventory:
    """It knows the faults that show in names and sizes. `succeeded` names tasks."""
    outputs = [(task.name, output) for task in tasks for output in _outputs(run, task, brief)]
    found = Inventory(run, brief, run.site.walk({output.path for _, output in outputs}, depth=3))
    for name, output in outputs:
        found.add(name, output, name in succeeded)
    return found


def _batches(files: list[StoredFile], sizes: dict[str, int]) -> Iterator[list[StoredFile]]:
    batch: list[StoredFile] = []
    for file in files:
        batch.append(file)
        if len(batch) == _BATCH_FILES or sum(sizes[each.path] for each in batch) > _BATCH_BYTES:
            yield batch
            batch = []
    if batch:
        yield batch


def _faults_in(run: Run, expected: dict[str, str | None]) -> dict[str, str]:
    """Files on a remote site are read by its own Python."""
    if not run.ssh:
        return {path: checksums.fault_of(Path(path), each) for path, each in expected.items()}
    program = Path(checksums.__file__).read_text("utf-8")
    result = run.ssh.run(["python3", "-I", "-", json.dumps(expected)], program)
    if result.status:
        raise SiteError(f"cannot read the files with python3 on {run.ssh.host}: {result.errors}")
    faults: dict[str, str] = json.loads(result.output.splitlines()[-1])
    return faults


def read_through(
    found: Inventory,
    only: Collection[str] | None = None,
    report: Callable[[int], None] = lambda done: None,
) -> None:
    """Compare the files, or `only` some, with their checksums. `report` gets the bytes so far."""
    unread = [f for f in found.files if not f.fault and (only is None or f.path in only)]
    faults, done = dict[str, str](), 0
    for batch in _batches(unread, found.sizes):
        faults |= _faults_in(found.run, {file.path: file.checksum for file in batch})
        done += sum(found.sizes[file.path] for file in batch)
        report(done)
    found.files = [replace(f, fault=f.fault or faults.get(f.path, "")) for f in found.files]


def note_faults(found: Inventory) -> None:
    """Keep the faults, so that `status` and `resume` know them without reading everything."""
    names = {os.path.relpath(file.path, found.run.folder): file.fault for file in found.faults}
    if names or noted_faults(found.run):
        found.run.mark(paths.DAMAGED, json.dumps(names).encode())


def noted_faults(run: Run) -> dict[str, str]:
    """By path: the fault that a file had when the run was last read through."""
    with suppress(ValueError, AttributeError):
        names = json.loads(run.site.read(run.folder, [paths.DAMAGED]).get(paths.DAMAGED, "{}"))
        return {os.path.normpath(f"{run.folder}/{name}"): fault for name, fault in names.items()}
    return {}


def stored_manifest(run: Run, folder: str) -> manifest.Manifest | None:
    """The manifest of a folder of parts, with its additions. None unless it can be read."""
    found = run.site.read("/", [f"{folder}/{manifest.FILE}", f"{folder}/{manifest.ADDITION_FILES}"])
    with suppress(ValueError, KeyError, TypeError):
        stored = checksums.unsealed(json.loads(found.pop(f"{folder}/{manifest.FILE}")))
        additions = [manifest.addition_of(found[name]) for name in sorted(found)]
        return manifest.manifest_of(stored, additions)
    return None
