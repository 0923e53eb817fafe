"""The failure modes of `catalogue.toml`."""

import re
import tomllib
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, Literal

FILE = Path(__file__).with_name("catalogue.toml")
UNKNOWN = "unknown"
STAGES = ("query", "dump", "train", "bench")
_CHOICES = {
    "when": ("start", "outside", "machine", "load", "work", "check"),
    "retry": ("never", "manual", "automatic"),
}
_PATTERN_KEYS = ("signs", "errors", "hints", "notices", "topics", "frames", "passages", "unless")
# What a variant has from its mode, unless it says otherwise.
_INHERITED_KEYS = ("title", "when", "stages", "retry", "yields_to", "may_be_survived")

Patterns = tuple[re.Pattern[str], ...]


@dataclass(frozen=True)
class Mode:
    """One known way to fail. The end of TRIAGE.md says what each field means."""

    id: str
    title: str
    when: str
    cause: str
    fix: str
    example: str
    variant: str = ""
    """The name of a special case of the mode, which has the mode's id and its own advice."""
    stages: list[str] = field(default_factory=list)
    states: list[str] = field(default_factory=list)
    retry: Literal["never", "manual", "automatic"] = "never"
    checks: list[str] = field(default_factory=list)
    proposal: str = ""
    codes: list[str] = field(default_factory=list)
    vague_codes: list[str] = field(default_factory=list)
    yields_to: list[str] = field(default_factory=list)
    may_be_survived: bool = False
    signs: Patterns = ()
    errors: Patterns = ()
    hints: Patterns = ()
    notices: Patterns = ()
    topics: Patterns = ()
    frames: Patterns = ()
    passages: Patterns = ()
    unless: Patterns = ()


def _parse_mode(name: str, keys: dict[str, Any]) -> Mode:
    try:
        for key, choices in _CHOICES.items():
            if keys.get(key, choices[0]) not in choices:
                raise ValueError(f"{key} must be one of {', '.join(choices)}")
        for key in keys.keys() & _PATTERN_KEYS:
            lines = keys[key].strip("\n").splitlines()
            keys[key] = tuple(re.compile(line) for line in lines)
        return Mode(name, **keys)
    except (TypeError, ValueError, re.error) as error:
        raise ValueError(f"{FILE}, [{name}]: {error}") from None


@cache
def modes_and_variants() -> tuple[Mode, ...]:
    """The whole catalogue in the order in which it is tried: each mode after its variants."""
    found = []
    for name, keys in tomllib.loads(FILE.read_text("utf-8-sig")).items():
        inherited = {key: keys[key] for key in _INHERITED_KEYS if key in keys}
        for variant, own in keys.pop("variants", {}).items():
            found.append(_parse_mode(name, inherited | own | {"variant": variant}))
        found.append(_parse_mode(name, keys))
    return tuple(found)


@cache
def modes() -> dict[str, Mode]:
    """All failure modes by id, without their variants."""
    return {mode.id: mode for mode in modes_and_variants() if not mode.variant}


def mode_of_code(code: str) -> Mode | None:
    """The mode of a step's own `error[code]`."""
    for mode in modes_and_variants():
        if code in mode.codes or code in mode.vague_codes:
            return mode
    return None


def mode_of_state(slurm_state: str) -> Mode | None:
    """The mode that a job's final state in Slurm shows, such as TIMEOUT."""
    for mode in modes().values():
        if slurm_state in mode.states:
            return mode
    return None
