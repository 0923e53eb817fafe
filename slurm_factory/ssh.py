"""A login node, through the system's ssh: its config, keys and jump hosts all apply."""

import io
import os
import shlex
import tarfile
import tempfile
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from .errors import NoAnswerError, SiteError
from .sites import Result, run_process

# Login scripts may print anything. Ours starts after this line.
_MARK = b"--draftline-output--\n"
_IDLE_SECONDS = 120


def _control_folder() -> Path:
    """Short, since a socket's path has about 100 bytes, and closed to other users."""
    base = tempfile.gettempdir()
    folder = Path(base if len(base) < 24 else "/tmp", f"draftline-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    found = folder.lstat()
    if found.st_uid != os.getuid() or found.st_mode & 0o077:
        raise SiteError(f"{folder} must be a folder that only you can use")
    return folder


def _glob(pattern: str) -> str:
    parent, name = os.path.split(pattern)
    pieces = "*".join(shlex.quote(piece) if piece else "" for piece in name.split("*"))
    if parent:
        return f"{shlex.quote(parent)}/{pieces}"
    return pieces


def _each_file(folder: str, patterns: Iterable[str]) -> str:
    """Shell code that prints the matching files' names, each ended by NUL."""
    return (
        f"cd {shlex.quote(folder)} && for name in {' '.join(map(_glob, patterns))}; do "
        "if [[ -f $name ]]; then printf '%s\\0' \"$name\"; fi; done"
    )


def _sizes_in(listed: bytes) -> dict[str, int]:
    entries = (entry.split(b" ", 1) for entry in listed.split(b"\0")[:-1])
    return {os.fsdecode(name): int(size) for size, name in entries}


@dataclass(frozen=True)
class SshSite:
    host: str
    user: str | None = None
    port: int | None = None
    identity: str | None = None
    setup: str = ""

    def _ssh(self) -> list[str]:
        return [
            "ssh",
            "-T",
            *("-o", "ControlMaster=auto", "-o", f"ControlPath={_control_folder()}/%C"),
            *("-o", f"ControlPersist={_IDLE_SECONDS}", "-o", "ServerAliveInterval=30"),
            *(("-l", self.user) if self.user else ()),
            *(("-p", str(self.port)) if self.port else ()),
            *(("-i", os.path.expanduser(self.identity)) if self.identity else ()),
            "--",
            self.host,
            "bash -s",
        ]

    def _shell(self, code: str, given: bytes = b"") -> tuple[int, bytes, bytes]:
        """Code and secrets travel on standard input, where no `ps` or login shell sees them.

        bash reads a group whole before it runs it, which leaves the rest of the input to the code.
        """
        script = f"{{\n{{ :\n{self.setup}\n}} </dev/null\nprintf %s {shlex.quote(_MARK.decode())}\n"
        script += f"{code}\nexit\n}}\n"
        done = run_process(self._ssh(), os.fsencode(script) + given)
        _, reached, output = done.stdout.partition(_MARK)
        if not reached:
            reason = done.stderr.decode(errors="replace").strip()
            raise NoAnswerError(f"cannot reach {self.host} over ssh: {reason}")
        return done.returncode, output, done.stderr

    def _checked(self, code: str, given: bytes = b"") -> bytes:
        status, output, errors = self._shell(code, given)
        if status:
            raise SiteError(f"on {self.host}: {errors.decode(errors='replace').strip()}")
        return output

    def run(
        self, command: Sequence[str], text: str = "", secrets: Mapping[str, str] | None = None
    ) -> Result:
        exports = "".join(f"export {k}={shlex.quote(v)}\n" for k, v in (secrets or {}).items())
        return Result.of(*self._shell(exports + shlex.join(command), os.fsencode(text)))

    def absolute(self, path: str) -> str:
        home = os.fsdecode(self._checked('printf %s "$HOME"'))
        return os.path.normpath(os.path.join(home, "." if path == "~" else path.removeprefix("~/")))

    def sizes(self, folder: str, patterns: Iterable[str]) -> dict[str, int]:
        code = f"{_each_file(folder, patterns)} | xargs -0r stat -L --printf '%s %n\\0' --"
        return _sizes_in(self._checked(code))

    def read(self, folder: str, patterns: Iterable[str]) -> dict[str, bytes]:
        # Status 1 means that a file changed while it was read, as a running job's files do.
        pack = "{ tar -chPf - --hard-dereference --ignore-failed-read --null -T - || (($? == 1)); }"
        packed = self._checked(f"{_each_file(folder, patterns)} | {pack}")
        with tarfile.open(fileobj=io.BytesIO(packed)) as archive:
            return {
                member.name: stream.read()
                for member in archive
                if (stream := archive.extractfile(member))
            }

    def read_range(self, path: str, start: int, count: int) -> bytes:
        return self._checked(f"tail -c +{start + 1} {shlex.quote(path)} | head -c {count}")

    def write(self, folder: str, files: Mapping[str, bytes], folders: Iterable[str] = ()) -> None:
        packed, ending = io.BytesIO(), f"{os.urandom(6).hex()}.tmp"
        with tarfile.open(fileobj=packed, mode="w:gz", compresslevel=1) as archive:
            for name, content in files.items():
                member = tarfile.TarInfo(f"{name}.{ending}")
                member.size, member.mtime = len(content), time.time()
                member.mode = 0o777 if content.startswith(b"#!") else 0o666
                archive.addfile(member, io.BytesIO(content))
        self._checked(
            f"set -e; mkdir -p {shlex.quote(folder)}; cd {shlex.quote(folder)}\n"
            f"mkdir -p . {shlex.join(folders)}\n"
            f"names=({shlex.join(files)})\n"
            "tar -xzmf - --no-same-owner --no-same-permissions || "
            f'{{ rm -f -- "${{names[@]/%/.{ending}}}"; exit 1; }}\n'
            f'for name in "${{names[@]}}"; do mv -fT -- "$name.{ending}" "$name"; done',
            packed.getvalue(),
        )

    def move(self, source: str, target: str) -> None:
        self._checked(shlex.join(["mv", "-T", "--", source, target]))

    def merge(self, source: str, target: str) -> None:
        self._checked(
            f"set -e; cd {shlex.quote(source)}; target={shlex.quote(target)}\n"
            "find . ! -type d -print0 | while IFS= read -rd '' name; do\n"
            '    mkdir -p "$target/${name%/*}"; mv -fT "$name" "$target/$name"\n'
            f"done\ncd /; rm -r {shlex.quote(source)}"
        )

    def walk(self, folders: Iterable[str], depth: int) -> dict[str, int]:
        named = shlex.join(folders)
        if not named:
            return {}
        # It fails for a folder that does not exist, and still lists the others.
        _, listed, _ = self._shell(f"find -L {named} -maxdepth {depth} -type f -printf '%s %p\\0'")
        return _sizes_in(listed)

    def real(self, paths: Sequence[str]) -> list[str]:
        given = b"".join(os.fsencode(path) + b"\0" for path in paths)
        found = self._checked("xargs -0r realpath -zm --", given)
        return list(map(os.fsdecode, found.split(b"\0")[:-1]))
