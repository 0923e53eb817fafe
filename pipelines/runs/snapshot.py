"""The code and inputs that a run keeps, so that later edits cannot change a queued job."""

import re
import shlex
from collections.abc import Iterable, Iterator
from pathlib import Path

from slurm_factory import paths

from ..bundled import CODE_ROOT
from ..findings import CommandError
from ..plan.helpers import ON_END, on_end_command
from ..plan.plan import Plan
from ..recipe.nodes import Node, to_yaml

MAX_SENT_BYTES = 256 * 2**20


def _files_under(folder: Path) -> Iterator[tuple[str, Path]]:
    for path in sorted(folder.rglob("*")):
        name = path.relative_to(folder)
        if path.is_file() and not any(part.startswith((".", "__pycache__")) for part in name.parts):
            yield str(name), path


def _script_bytes(path: Path) -> bytes:
    """bash stumbles over a byte-order mark and over CRLF."""
    content = path.read_bytes()
    if b"\0" in content:
        return content
    return content.removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n")


def _with_siblings(script: Path) -> dict[str, bytes]:
    """The script, and the shell and Python files beside it that it names, directly or not."""
    files = {script.name: _script_bytes(script)}
    others = [path for path in script.parent.iterdir() if path.suffix in (".py", ".sh")]
    unread = [script.name]
    while unread:
        text = files[unread.pop()].decode(errors="replace")
        for path in others:
            imported = "$^"
            if path.suffix == ".py":
                imported = rf"\b(import|from) +{re.escape(path.stem)}\b"
            if path.name not in files and (path.name in text or re.search(imported, text)):
                files[path.name] = _script_bytes(path)
                unread.append(path.name)
    return files


def own_code() -> dict[str, bytes]:
    """This draftline's steps, by their names in a run's folder."""
    files = _files_under(CODE_ROOT / "common")
    return {f"{paths.CODE}/common/{name}": path.read_bytes() for name, path in files}


def count_of_steps_files(names: Iterable[str]) -> int:
    return sum(name.startswith(f"{paths.CODE}/common/") for name in names)


def code_files(plan: Plan) -> dict[str, bytes]:
    return own_code() | task_files(plan)


def task_files(plan: Plan) -> dict[str, bytes]:
    files: dict[str, bytes] = {}
    for task in plan.tasks:
        own = {}
        if task.own_script:
            own = _with_siblings(task.own_script)
        requirements = plan.requirements_file(task)
        if requirements:
            own["requirements.txt"] = requirements.read_bytes()
        files |= {f"{paths.CODE}/{task.name}/{name}": content for name, content in own.items()}
    if plan.destination.ssh and on_end_command(plan):
        # The cluster has no launcher of its own.
        for package in ("common", "pipelines", "slurm_factory"):
            inside = f"{paths.CODE}/{ON_END}/{package}"
            files |= {f"{inside}/{n}": p.read_bytes() for n, p in _files_under(CODE_ROOT / package)}
    return files


def _repointed(node: Node, written: str, sent: str) -> Node:
    if isinstance(node.value, dict):
        return Node({k: _repointed(v, written, sent) for k, v in node.value.items()}, node.at)
    if not isinstance(node.value, list):
        if node.text == written:
            return Node.string(sent, node.at)
        return node
    # An item of a list may be several words.
    word = re.compile(rf"(?<=[\s=]){re.escape(written)}(?!\S)")
    items = (
        Node.string(word.sub(lambda _: shlex.quote(sent), item.text), item.at)
        if word.search(item.text)
        else _repointed(item, written, sent)
        for item in node.value
    )
    return Node(list(items), node.at)


def recipe_text(plan: Plan, root: Node | None = None) -> str:
    """It names the run's own copies of sent inputs, so that a resume from anywhere uses those."""
    root = root or plan.recipe.layers.root
    if plan.destination.ssh:
        for task in plan.tasks:
            for path, written in task.local_inputs.items():
                root = _repointed(root, written, plan.host_path(path))
    return to_yaml(root)


def input_files(plan: Plan) -> dict[str, bytes]:
    found: dict[str, Path] = {}
    for source, name in plan.sent_inputs.items():
        path = Path(source)
        if path.is_dir():
            found |= {str(Path(name, inner)): file for inner, file in _files_under(path)}
        else:
            found[str(Path(name))] = path
    if sum(path.stat().st_size for path in found.values()) > MAX_SENT_BYTES:
        raise CommandError(
            f"{', '.join(plan.sent_inputs)} would have to be sent, and that is over "
            f"{MAX_SENT_BYTES // 2**20} MiB. Put it on the cluster, and name its path there."
        )
    return {name: path.read_bytes() for name, path in found.items()}
