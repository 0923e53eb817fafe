"""`manifest.json`: what an output folder holds, and the settings that decided it."""

import hashlib
import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from ..errors import StepError
from ..options.declaration import Options
from .atomic import write_once
from .work import Work, differences

FILE = "manifest.json"

Kind = Literal["conversations", "hidden-states", "training", "draft", "benchmark"]

VERSIONS: dict[str, int] = {
    "conversations": 1,
    "hidden-states": 1,
    "training": 1,
    "draft": 1,
    "benchmark": 2,
}


@dataclass(frozen=True)
class Manifest:
    """`settings` decide the content and must match on resume; `facts` only describe it."""

    kind: Kind
    settings: dict[str, Any]
    parts: list[int] = field(default_factory=list)
    facts: dict[str, Any] = field(default_factory=dict)
    fingerprints: dict[str, str] = field(default_factory=dict)
    """For those settings that name an input: what it held."""

    @property
    def work(self) -> Work:
        return Work(self.settings, self.fingerprints)

    @property
    def digest(self) -> str:
        """Names this content, so that the next stage can record what it was made from."""
        named: list[object] = [self.kind, self.settings, self.parts]
        if self.fingerprints:
            named.append(self.fingerprints)
        text = json.dumps(named, sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    def to_text(self) -> str:
        fields = asdict(self)
        header = {"format": f"draftline/{fields.pop('kind')}", "version": VERSIONS[self.kind]}
        return json.dumps(header | fields, indent=2) + "\n"


def _load(path: Path) -> dict[str, Any] | None:
    """The content of one of our manifests; None for a missing or foreign file."""
    try:
        text = path.read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        return None
    if b'"draftline/' not in text[:100]:
        return None
    try:
        stored: dict[str, Any] = json.loads(text)
    except ValueError as error:
        raise StepError("damaged-output", f"{path} is damaged: {error}") from None
    return stored


def has_manifest(folder: Path) -> bool:
    return _load(folder / FILE) is not None


def stored_version(folder: Path, kind: Kind) -> int | None:
    """The format version of the folder, if it holds this kind."""
    stored = _load(folder / FILE) or {}
    if stored.get("format") == f"draftline/{kind}":
        return stored.get("version")
    return None


def read_manifest(folder: Path, kind: Kind) -> Manifest:
    path = folder / FILE
    stored = _load(path)
    if stored is None:
        raise StepError("missing-input", f"{folder} holds no {kind}: it has no {FILE} of ours")
    if stored.get("format") != f"draftline/{kind}":
        raise StepError("wrong-input", f"{path} describes {stored.get('format')}, not {kind}")
    if stored.get("version") != VERSIONS[kind]:
        raise StepError(
            "unknown-format",
            f"{path} has format version {stored.get('version')}, and this draftline reads "
            f"version {VERSIONS[kind]}. Upgrade draftline; the folder is untouched.",
        )
    return manifest_of(stored)


def manifest_of(stored: dict[str, Any]) -> Manifest:
    """From the parsed content of a `manifest.json` of ours."""
    kind, fingerprints = stored["format"].removeprefix("draftline/"), stored.get("fingerprints", {})
    return Manifest(kind, stored["settings"], stored["parts"], stored["facts"], fingerprints)


def claim(folder: Path, wanted: Manifest, *declarations: type[Options]) -> Manifest:
    """Make `folder` the home of `wanted`, or confirm that it holds the same work.

    Gives the manifest that the folder has. `declarations` hold the options among the settings.
    """
    if not (folder / FILE).exists():
        write_once(folder / FILE, wanted.to_text())
    found = read_manifest(folder, wanted.kind)
    changes = differences(found.work, wanted.work, *declarations)
    if changes:
        raise StepError(
            "settings-changed",
            f"{folder} was made with other settings: {'; '.join(map(str, changes))}. "
            "Restore them, or write to another folder.",
        )
    return found
