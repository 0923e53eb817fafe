"""A run: its record, and the site and executor that hold it."""

import fcntl
import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TextIO

from slurm_factory import paths
from slurm_factory.errors import SiteError
from slurm_factory.executors import Executor
from slurm_factory.local import LocalExecutor
from slurm_factory.sites import LocalSite, Site
from slurm_factory.slurm import SlurmExecutor
from slurm_factory.ssh import SshSite

from ..findings import CommandError
from ..plan.destination import DEFAULT_JOB_DIR
from .record import RunRecord
from .teams import sharing

_REMOTE = "remote.json"
_REMOTE_VERSION = 1
_STALE_MINUTES = 15


@dataclass
class Run:
    """`home` is its folder on this machine. Over ssh, that only points to the real one."""

    home: Path
    record: RunRecord
    ssh: SshSite | None = None
    moved_from: str | None = None

    @property
    def folder(self) -> str:
        return self.record.folder

    @property
    def site(self) -> Site:
        if self.ssh and self.record.group_writable:
            return replace(self.ssh, setup=f"{self.ssh.setup}\numask g+rwx")
        return self.ssh or LocalSite()

    @property
    def executor(self) -> Executor:
        if self.record.executor == "local":
            return LocalExecutor(self.folder)
        return SlurmExecutor(self.site)

    def write(self, files: dict[str, bytes]) -> None:
        """To the run's folder, and to its pointer on this machine."""
        with sharing(self.record.group_writable):
            self.site.write(self.folder, files)
        if self.ssh:
            pointer = {"version": _REMOTE_VERSION, "folder": self.folder, "ssh": asdict(self.ssh)}
            LocalSite().write(str(self.home), files | {_REMOTE: json.dumps(pointer).encode()})

    def save(self) -> None:
        self.write({paths.RECORD: self.record.to_bytes()})

    def reload(self) -> None:
        self.record = open_run(self.home).record

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep a second launcher on this machine from submitting the run too."""
        with sharing(self.record.group_writable), self._lock_file() as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise CommandError(f"another launcher is running {self.home}") from None
            except OSError:
                pass  # Some shared file systems have no locks; `submitting` needs none.
            yield

    def _lock_file(self) -> TextIO:
        try:
            return (self.home / ".launcher.lock").open("a")
        except PermissionError:
            raise CommandError(
                f"you may not write {self.home}, which is {self.record.owner}'s. It needs "
                "`group_writable: true` in the profile at its launch, or else use --from"
            ) from None

    @contextmanager
    def submitting(self) -> Iterator[None]:
        """Shut out launchers on all machines, and any that has acted since this one looked."""
        mark, site = f"{self.folder}/{paths.STATE}/.submitting", self.site
        site.run(["find", mark, "-maxdepth", "0", "-mmin", f"+{_STALE_MINUTES}", "-delete"])
        # On a full disk it cannot be made, and `clean` must still work.
        if site.run(["mkdir", mark]).status and not site.run(["test", "-d", mark]).status:
            raise CommandError(
                f"another launcher is submitting {self.home}. If it has died, remove {mark}"
            )
        try:
            if open_run(self.home).record.to_bytes() != self.record.to_bytes():
                raise CommandError(f"another launcher has just changed {self.home}")
            yield
        finally:
            site.run(["rmdir", mark])

    def other(self, folder: str) -> "Run | None":
        """Another run on the same site, to read. None if it is gone or out of reach."""
        with suppress(OSError, SiteError):
            if not self.ssh:
                return open_run(Path(folder))
            content = self.ssh.read(folder, [paths.RECORD]).get(paths.RECORD)
            if content:
                return Run(Path(folder), RunRecord.from_bytes(content, folder), self.ssh)
        return None


def _moved(record: RunRecord, folder: str) -> RunRecord:
    """A run folder that was moved or copied stands for itself, not for where it came from."""
    old, new = (json.dumps(path)[1:-1] for path in (record.folder, folder))
    text = record.to_bytes().decode().replace(f'"{old}/', f'"{new}/')
    return RunRecord.from_bytes(text.encode(), folder).model_copy(update={"folder": folder})


def open_run(home: Path) -> Run:
    home = Path(os.path.abspath(home))
    if not (home / _REMOTE).exists():
        record = RunRecord.from_bytes((home / paths.RECORD).read_bytes(), str(home / paths.RECORD))
        same = os.path.exists(record.folder) and os.path.samefile(record.folder, home)
        if same:
            return Run(home, record)
        return Run(home, _moved(record, str(home)), None, record.folder)
    pointer = json.loads((home / _REMOTE).read_bytes())
    if pointer["version"] != _REMOTE_VERSION:
        raise CommandError(f"{home / _REMOTE} is from a newer draftline; upgrade to open it")
    ssh, folder = SshSite(**pointer["ssh"]), pointer["folder"]
    content = ssh.read(folder, [paths.RECORD]).get(paths.RECORD, b"")
    return Run(home, RunRecord.from_bytes(content, f"{ssh.host}:{folder}/{paths.RECORD}"), ssh)


def _latest_pointer() -> Path:
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    here = hashlib.sha256(os.fsencode(os.getcwd())).hexdigest()[:16]
    return Path(state, "draftline", "latest", here)


def remember_as_latest(run: Run) -> None:
    """So that commands in this folder find the run, wherever its `job_dir` is."""
    with suppress(OSError):
        _latest_pointer().parent.mkdir(parents=True, exist_ok=True)
        _latest_pointer().write_bytes(os.fsencode(run.home))


def runs_under(folder: Path) -> list[Path]:
    patterns = (paths.RECORD, f"*/{paths.RECORD}", f"*/*/{paths.RECORD}")
    for pattern in patterns:
        found = [record.parent for record in folder.glob(pattern)]
        if found:
            return found
    return []


def find_run(name: str | None) -> Run:
    """`name` is a run folder or a folder above runs. With neither, take the latest from here."""
    if name:
        found = runs_under(Path(name).expanduser())
        if not found:
            raise CommandError(f"{name} is no run folder: it has no {paths.RECORD}")
        return open_run(max(found, key=lambda path: path.name))
    found = runs_under(Path(os.environ.get("SLURM_JOB_DIR") or DEFAULT_JOB_DIR))
    with suppress(OSError):
        found += runs_under(Path(os.fsdecode(_latest_pointer().read_bytes())))
    if not found:
        raise CommandError("no run was launched from this folder; name a run folder")
    return open_run(max(found, key=lambda path: path.name))
