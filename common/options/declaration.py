"""The vocabulary in which options are declared: a pydantic model, with marks on its fields."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar, Literal, TypeVar, get_args, get_origin

from pydantic import BaseModel, ConfigDict
from pydantic.fields import FieldInfo

SCRATCH = "/scratchspace"
SCRATCH_VARIABLE = "DRAFTLINE_SCRATCH"

Separator = Literal["never", "optional", "required"]
Mark = TypeVar("Mark")


@dataclass(frozen=True)
class Content:
    """The option decides the output: with another value, finished work must be done again."""

    was_always_recorded: bool = True
    """False if it could be set before it had this mark. A record that lacks it then says nothing
    about its value, where otherwise that means the default."""


@dataclass(frozen=True)
class Elastic:
    """The option decides the output too, but unfinished work may go on with another value.

    Finished work is not reused across a change of it. A job never refuses its folder over it.
    """


@dataclass(frozen=True)
class Gate:
    """The option decides whether the task succeeds or how far it goes, but not what it writes.

    With another value the task must run again, though it may keep its finished work.
    """


@dataclass(frozen=True)
class Inherits:
    """In a step that follows the query: unless it is given, it takes the query's given value."""

    name: str = ""
    """The query's name for it, where that is another."""


@dataclass(frozen=True)
class Reads:
    """The option names an input, of one of these kinds."""

    kinds: tuple[str, ...]


@dataclass(frozen=True)
class Baseline:
    """The input is an earlier draft, to start from or to compare with. The step works without."""


@dataclass(frozen=True)
class Writes:
    """The option names an output folder."""

    kind: str


@dataclass(frozen=True)
class FromEnvironment:
    """The variable that gives the option where no argument does."""

    name: str


@dataclass(frozen=True)
class AlsoCalled:
    names: tuple[str, ...]


@dataclass(frozen=True)
class EngineFlag:
    """The option stands before `--`, among the engine's flags, and the step reads it too."""


@dataclass(frozen=True)
class Length:
    """The option limits the tokens of a sample."""


@dataclass(frozen=True)
class NeedsNetwork:
    """With this option set, the job needs a network, in order to do `what`."""

    what: str
    fix: str


@dataclass(frozen=True)
class Planned:
    """Values that match load and are checked, but cannot run yet: a launch refuses them."""

    values: str = ".*"


class Options(BaseModel):
    """A field that is itself `Options` is a group, written `group.name=value`."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        defer_build=True,
        protected_namespaces=(),
        allow_inf_nan=False,
    )

    separator: ClassVar[Separator] = "never"
    """Whether `--` parts the engine's flags from the step's own."""
    follows_the_query: ClassVar[bool] = False
    """Whether the options that are marked `Inherits` default to the query's."""

    @classmethod
    def unsupported(cls, values: Mapping[str, Any]) -> dict[str, str]:
        """What `values` ask for that this version cannot run, by option."""
        asked = ((o, o.mark(Planned), values.get(o.name)) for o in options_of(cls))
        return {
            option.name: f"{option.spelling}{'=' if len(option.path) > 1 else ' '}{value}"
            for option, planned, value in asked
            if planned and value is not None and re.fullmatch(planned.values, str(value), re.S)
        }

    def value_of(self, option: "Option") -> Any:
        value: Any = self
        for name in option.path:
            value = getattr(value, name)
        return value

    def marked(self, mark: type) -> dict[str, Any]:
        """The values of the options that carry `mark`, by name."""
        return {o.name: self.value_of(o) for o in options_of(type(self)) if o.mark(mark)}


def canonical(name: str) -> str:
    """`--max-tokens` and `max_tokens` are one name."""
    return name.lstrip("-").replace("-", "_")


@dataclass(frozen=True)
class Option:
    path: tuple[str, ...]
    field: FieldInfo

    @property
    def name(self) -> str:
        return ".".join(self.path)

    @property
    def spelling(self) -> str:
        """As the docs write it."""
        if len(self.path) > 1:
            return self.name
        return "--" + self.name.replace("_", "-")

    @property
    def names(self) -> tuple[str, ...]:
        others = self.mark(AlsoCalled)
        return (self.name, *(others.names if others else ()))

    @property
    def default(self) -> Any:
        """None for an option that is required."""
        return None if self.field.is_required() else self.field.default

    @property
    def kinds(self) -> tuple[str, ...]:
        """The kinds of data that its path may hold. Empty if it names no input and no output."""
        reads, writes = self.mark(Reads), self.mark(Writes)
        if writes:
            return (writes.kind,)
        return reads.kinds if reads else ()

    @property
    def is_switch(self) -> bool:
        return self.field.annotation is bool

    @property
    def is_mapping(self) -> bool:
        kinds = (self.field.annotation, *get_args(self.field.annotation))
        return any(get_origin(kind) is dict for kind in kinds)

    def mark(self, kind: type[Mark]) -> Mark | None:
        for mark in self.field.metadata:
            if isinstance(mark, kind):
                return mark
        return None


def _walk(model: type[Options], prefix: tuple[str, ...]) -> Iterator[Option]:
    for name, field in model.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, Options):
            yield from _walk(field.annotation, (*prefix, name))
        elif not field.exclude:
            yield Option((*prefix, name), field)


@cache
def options_of(model: type[Options]) -> tuple[Option, ...]:
    return tuple(_walk(model, ()))


@cache
def options_marked(model: type[Options], kind: type[object]) -> dict[str, Option]:
    return {option.name: option for option in options_of(model) if option.mark(kind)}


@cache
def options_by_name(model: type[Options]) -> dict[str, Option]:
    return {name: option for option in options_of(model) for name in option.names}


def find_option(model: type[Options], name: str) -> Option | None:
    """The option that `name` sets, whole or, as in `rope_parameters.factor`, by one of its keys."""
    known, name = options_by_name(model), canonical(name)
    outer = known.get(name.rpartition(".")[0])
    return known.get(name) or (outer if outer and outer.is_mapping else None)
