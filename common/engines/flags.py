"""An engine's command line, which a recipe's flags and our own make up together."""

import json
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import TypeVar

from ..options.declaration import Options, canonical, find_option
from ..options.parser import is_flag, parse_or_fail

Model = TypeVar("Model", bound=Options)


def _name(group: tuple[str, ...]) -> str:
    """One name for `--x`, `--no-x`, `--x=1` and `--x.key`."""
    return canonical(group[0].partition("=")[0]).partition(".")[0].removeprefix("no_")


@dataclass(frozen=True)
class Flags:
    """Each group is a flag with its values, as they were written."""

    groups: tuple[tuple[str, ...], ...] = ()

    @classmethod
    def parse(cls, words: Iterable[str]) -> "Flags":
        groups: list[tuple[str, ...]] = []
        for word in words:
            if is_flag(word) or not groups:
                groups.append(())
            groups[-1] += (word,)
        return cls(tuple(groups))

    @classmethod
    def of(cls, values: Mapping[str, object]) -> "Flags":
        """True is a switch, a mapping is JSON, and None or False leaves the flag out."""

        def words(value: object) -> tuple[str, ...]:
            if isinstance(value, dict):
                return (json.dumps(value),)
            if value is True:
                return ()
            return (str(value),)

        given = ((k, v) for k, v in values.items() if v is not None and v is not False)
        return cls(tuple((f"--{name}", *words(value)) for name, value in given))

    @classmethod
    def dashed(cls, values: Mapping[str, object]) -> "Flags":
        return cls.of({name.replace("_", "-"): value for name, value in values.items()})

    @property
    def words(self) -> list[str]:
        return [word for group in self.groups for word in group]

    @property
    def names(self) -> set[str]:
        return set(map(_name, self.groups))

    def value(self, name: str) -> str | None:
        group = next((g for g in reversed(self.groups) if _name(g) == name), None)
        if group:
            if group[1:]:
                return group[1]
            return group[0].partition("=")[2]
        return None

    def text(self, name: str) -> str:
        """All that is written for a flag, whether as JSON or as several `--flag.key value`."""
        return " ".join(word for group in self.groups if _name(group) == name for word in group)

    def without(self, names: Collection[str]) -> "Flags":
        return Flags(tuple(group for group in self.groups if _name(group) not in names))

    def __or__(self, other: "Flags") -> "Flags":
        """Where both have a flag, `other` wins."""
        return Flags(self.without(other.names).groups + other.groups)

    def typed(self, model: type[Model], strict: bool = False) -> Model:
        """Those that `model` declares. Unless `strict`, the rest are the engine's business."""
        known = (g for g in self.groups if strict or find_option(model, g[0].partition("=")[0]))
        return parse_or_fail(model, [word for group in known for word in group], {})
