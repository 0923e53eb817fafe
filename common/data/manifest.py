"""`manifest.json`: what an output folder holds, and the settings that decided it."""

import hashlib
import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from ..errors import StepError
from .atomic import write_once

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

    @property
    def digest(self) -> str:
        """Names this content, so that the next stage can record what it was made from."""
        text = json.dumps([self.kind, self.settings, self.parts], sort_keys=True)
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
    return stored.get("version") if stored.get("format") == f"draftline/{kind}" else None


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
    return Manifest(kind, stored["settings"], stored["parts"], stored["facts"])


def claim(folder: Path, wanted: Manifest) -> Manifest:
    """Make `folder` the home of `wanted`, or confirm that it is. Two kinds of data never mix."""
    if not (folder / FILE).exists():
        write_once(folder / FILE, wanted.to_text())
    found = read_manifest(folder, wanted.kind)
    settings = json.loads(json.dumps(wanted.settings))
    changes = [
        f"{name} was {_brief(found.settings.get(name))} and is now {_brief(value)}"
        for name, value in settings.items()
        if found.settings.get(name) != value
    ]
    if changes:
        raise StepError(
            "settings-changed",
            f"{folder} was made with other settings: {'; '.join(changes)}. "
            "Restore them, or write to another folder.",
        )
    return found


def _brief(value: object) -> str:
    text = json.dumps(value)
    return text if len(text) <= 100 else text[:100] + "…"
