"""The one answer to the question "is this the same work?".

`--from`, `resume` and a job that finds its output folder in use all ask it here.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ..options.declaration import Content, Elastic, Gate, Options, options_of

_LONGEST_SHOWN = 100


@dataclass(frozen=True)
class Work:
    """All that decides a task's output."""

    settings: Mapping[str, Any]
    """By name. An input stands here as its path, or as its Hub id."""
    fingerprints: Mapping[str, str] = field(default_factory=dict)
    """By the same names: what an input held, where that could be read."""


@dataclass(frozen=True)
class Difference:
    """One setting in which the work that is wanted differs from the work that was done."""

    name: str
    before: Any
    after: Any

    @property
    def is_in_place(self) -> bool:
        """Whether an input has kept its path, and changed its content."""
        return bool(self.before == self.after)

    def __str__(self) -> str:
        if self.is_in_place:
            return f"the content of {self.after} has changed"
        return f"{self.name} was {_shortened(self.before)} and is now {_shortened(self.after)}"


def _shortened(value: object) -> str:
    text = json.dumps(value)
    if len(text) > _LONGEST_SHOWN:
        return text[:_LONGEST_SHOWN] + "…"
    return text


def as_stored(value: Any) -> Any:
    """`value` as it reads back from JSON, which has lists for tuples."""
    return json.loads(json.dumps(value))


def _are_comparable(one: str | None, other: str | None) -> bool:
    """A fingerprint may begin with its kind, such as `commit:`. Two kinds say nothing together."""
    return bool(one and other and one.rpartition(":")[0] == other.rpartition(":")[0])


def differences(done: Work, wanted: Work, *declarations: type[Options]) -> list[Difference]:
    """Where `wanted` differs from the work that was `done`. With none, it is the same work.

    An input counts by its fingerprint if both sides have one, so a copy elsewhere is the same
    input. Otherwise it counts by its path.

    A record cannot name an option that was added after it. Such an option had its default, which
    is looked up in the `declarations`. So a new option needs a default that keeps the old output.
    """
    declared = {option.name: option for each in declarations for option in options_of(each)}
    found = []
    for name, after in as_stored(dict(wanted.settings)).items():
        before, option = done.settings.get(name), declared.get(name)
        if name not in done.settings and option:
            mark = option.mark(Content)
            if mark and not mark.was_always_recorded:
                continue
            if mark or option.mark(Elastic) or option.mark(Gate):
                before = as_stored(option.default)

        fingerprints = done.fingerprints.get(name), wanted.fingerprints.get(name)
        if _are_comparable(*fingerprints):
            is_same = fingerprints[0] == fingerprints[1]
        else:
            is_same = before == after
        if not is_same:
            found.append(Difference(name, before, after))
    return found
