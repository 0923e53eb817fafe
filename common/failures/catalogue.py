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
_PATTERN_KEYS = ("signs", "errors", "hints", "notices", "topics", "frames", "unless")

Patterns = tuple[re.Pattern[str], ...]


@dataclass(frozen=True)
class Mode:
    """TRIAGE.md says what each key means."""

    id: str
    title: str
    when: str
    cause: str
    fix: str
    example: str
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
    unless: Patterns = ()


def _mode(name: str, keys: dict[str, Any]) -> Mode:
    try:
        for key, choices in _CHOICES.items():
            if keys.get(key, choices[0]) not in choices:
                raise ValueError(f"{key} must be one of {', '.join(choices)}")
        for key in keys.keys() & _PATTERN_KEYS:
            keys[key] = tuple(map(re.compile, keys[key].strip("\n").splitlines()))
        return Mode(name, **keys)
    except (TypeError, ValueError, re.error) as error:
        raise ValueError(f"{FILE}, [{name}]: {error}") from None


@cache
def modes() -> dict[str, Mode]:
    entries = tomllib.loads(FILE.read_text("utf-8-sig"))
    return {name: _mode(name, keys) for name, keys in entries.items()}


def mode_of_code(code: str) -> Mode | None:
    """For the code of one of our own errors."""
    return next((m for m in modes().values() if code in m.codes or code in m.vague_codes), None)


def mode_of_state(slurm_state: str) -> Mode | None:
    return next((mode for mode in modes().values() if slurm_state in mode.states), None)
