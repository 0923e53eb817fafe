"""Install a task's `reqs` beside its environment: install.py FOLDER ATTEMPT PIP_ARGUMENT...

Only what the environment lacks is installed, and only once for all the jobs of a submission that
ask for the same. It goes into a virtual environment in FOLDER, because an image may be read-only
and a Python shared. The program prints a path that holds `lib`, for PYTHONPATH, and `scripts`.

A user's own script may run on an old Python, so this file keeps to what Python 3.9 has.
"""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import importlib.util
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
import venv
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

# `datasets` caps these at the releases of its day, so an image is often ahead of every `datasets`.
_MAY_BE_REPLACED = {"fsspec", "dill"}
_URL_FLAGS = ("-i", "--index-url", "--extra-index-url", "-f", "--find-links", "-e", "-r")
# Debian has versions that pip refuses in a constraint.
_PEP_440 = re.compile(r"(\d+!)?\d+(\.\d+)*((a|b|rc)\d+)?(\.post\d+)?(\.dev\d+)?(\+[\w.]+)?")


def _canonical(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def _distributions(path: list[str]) -> dict[str, metadata.Distribution]:
    """The packages on an import path, by name. Of two with one name, the first is imported."""
    found: dict[str, metadata.Distribution] = {}
    for distribution in metadata.distributions(path=path):
        name = distribution.metadata["Name"]
        if name and _PEP_440.fullmatch(distribution.version or ""):
            found.setdefault(_canonical(name), distribution)
    return found


def _requirement_lines(arguments: list[str]) -> list[str]:
    """The arguments, with each requirements file's lines in place of its path."""
    lines = []
    for at, word in enumerate(arguments):
        if at and arguments[at - 1] in ("-r", "--requirement") and os.path.isfile(word):
            lines += Path(word).read_text("utf-8-sig", errors="replace").splitlines()
        else:
            lines.append(word)
    return lines


def _named_packages(lines: list[str]) -> set[str]:
    return {_canonical(re.split(r"[^\w.-]", line.strip())[0]) for line in lines}


def _without_secrets(arguments: list[str], file: Path) -> list[str]:
    """Move the arguments that name a secret to `file`, where pip and uv read it as `${NAME}`."""
    plain: list[str] = []
    lines = []
    for word in arguments:
        line = word
        for name in os.environ.get("DRAFTLINE_SECRETS", "").split():
            line = line.replace(f"<<env.{name}>>", f"${{{name}}}")
        if line == word:
            plain.append(word)
        elif plain and plain[-1] in _URL_FLAGS:
            lines.append(f"{plain.pop()} {line}\n")
        else:
            lines.append(f"{line}\n")
    if not lines:
        return plain
    file.write_text("".join(lines))
    return [*plain, "--requirement", str(file)]


class _Installation:
    """A new virtual environment, in which pip takes the job's packages for installed."""

    def __init__(self, folder: Path, present: dict[str, metadata.Distribution]) -> None:
        self.folder, self._present = folder, present
        venv.create(folder, symlinks=True)
        self.packages = next(folder.glob("lib/python*/site-packages"))
        inherited = [path for path in sys.path[1:] if os.path.isdir(path)]
        (self.packages / "environment.pth").write_text("\n".join(inherited) + "\n")

    @contextlib.contextmanager
    def _shown_to_uv(self) -> Iterator[None]:
        """uv reads no .pth file, so each package of the environment gets a record with no files."""
        records = []
        for name, distribution in self._present.items():
            record = self.packages / f"{name.replace('-', '_')}-{distribution.version}.dist-info"
            record.mkdir()
            text = distribution.read_text("METADATA") or distribution.read_text("PKG-INFO") or ""
            (record / "METADATA").write_text(text, "utf-8")
            (record / "RECORD").touch()
            records.append(record)
        yield
        for record in records:
            if record.exists() and not (record / "RECORD").read_bytes():
                shutil.rmtree(record)

    def run_installer(self, arguments: list[str]) -> int:
        python = str(self.folder / "bin" / "python")
        if importlib.util.find_spec("pip"):
            pip = [python, "-m", "pip", "install", "--disable-pip-version-check"]
            return subprocess.call([*pip, *arguments], stdout=sys.stderr)
        if not shutil.which("uv"):
            sys.exit(
                f"error[missing-package]: reqs need pip or uv, and {sys.executable} has neither"
            )
        with self._shown_to_uv():
            uv = ["uv", "pip", "install", "--python", python, "--link-mode=copy"]
            return subprocess.call([*uv, *arguments], stdout=sys.stderr)

    def replaced(self) -> dict[str, metadata.Distribution]:
        """What it has installed in front of a package of the environment."""
        installed = _distributions([str(self.packages)])
        return {name: new for name, new in installed.items() if name in self._present}

    def describe(self, names: list[str]) -> str:
        new = self.replaced()
        return ", ".join(f"{n} {self._present[n].version} by {new[n].version}" for n in names)

    def expose(self) -> None:
        """Make `lib` and `scripts`. The latter lacks the Python, which stays the job's own."""
        exposed = self.folder / "exposed"
        (exposed / "scripts").mkdir(parents=True)
        (exposed / "lib").symlink_to(os.path.relpath(self.packages, exposed))
        for script in (self.folder / "bin").iterdir():
            if not script.is_symlink() and not script.name.lower().startswith("activate"):
                (exposed / "scripts" / script.name).symlink_to(f"../../bin/{script.name}")


def _install(
    folder: Path, arguments: list[str], named: set[str], present: dict[str, metadata.Distribution]
) -> None:
    """Keep every package of the environment, unless `reqs` names it."""
    installation = _Installation(folder, present)
    arguments = _without_secrets(arguments, folder / "with-secrets.txt")
    kept = sorted(present.keys() - named - _MAY_BE_REPLACED)
    constraints = folder / "constraints.txt"
    constraints.write_text("".join(f"{name}=={present[name].version}\n" for name in kept))
    if installation.run_installer(["--constraint", str(constraints), *arguments]):
        print("draftline: trying reqs without the environment's versions", file=sys.stderr)
        status = installation.run_installer(arguments)
        if status:
            sys.exit(status)
        replaced = installation.replaced()
        # Whoever asks for another release of a package also asks for what that release needs.
        is_meant = any(n in named or d.read_text("direct_url.json") for n, d in replaced.items())
        unnamed = sorted(replaced.keys() - _MAY_BE_REPLACED)
        if unnamed and not is_meant:
            sys.exit(
                f"error[reqs-conflict]: reqs would replace {installation.describe(unnamed)}. "
                f"To allow that, add to reqs: {' '.join(unnamed)}"
            )
    names = sorted(installation.replaced())
    if names:
        print(f"draftline: reqs replace {installation.describe(names)}", file=sys.stderr)
    installation.expose()


def main(parent: Path, attempt: str, arguments: list[str]) -> Path:
    present, lines = _distributions(sys.path), _requirement_lines(arguments)
    versions = sorted((name, distribution.version) for name, distribution in present.items())
    identity = repr([sys.executable, sys.version, platform.machine(), versions, lines])
    link = parent / f"{attempt}.{hashlib.sha256(identity.encode()).hexdigest()[:12]}"
    if link.exists():
        return link
    parent.mkdir(parents=True, exist_ok=True)
    with open(f"{link}.lock", "a") as lock:
        # Some shared file systems have no locks. Several jobs then install, and the first wins.
        with contextlib.suppress(OSError):
            fcntl.flock(lock, fcntl.LOCK_EX)
        if link.exists():
            return link
        folder = Path(tempfile.mkdtemp(prefix=f"{link.name}.", dir=parent))
        shutil.copymode(parent, folder)
        try:
            _install(folder, arguments, _named_packages(lines), present)
            with contextlib.suppress(FileExistsError):
                link.symlink_to(f"{folder.name}/exposed")
        finally:
            if link.resolve().parent != folder.resolve():
                shutil.rmtree(folder)
    return link


if __name__ == "__main__":
    print(main(Path(sys.argv[1]), sys.argv[2], sys.argv[3:]))
