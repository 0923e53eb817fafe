"""The vocabulary in which options are declared: a pydantic model, with marks on its fields."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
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
class Grows:
    """The option is `Content`, but a larger value only adds to the finished work. None is all."""

    @staticmethod
    def is_larger(after: int | None, before: int | None) -> bool:
        return before is not None and (after is None or after > before)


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
        found = {}
        for name, option in options_marked(cls, Planned).items():
            planned, value = option.mark(Planned), values.get(name)
            if planned and value is not None and re.fullmatch(planned.values, str(value), re.S):
                found[name] = option.written_with(value)
        return found

    @classmethod
    def can_grow(cls, values: Mapping[str, Any]) -> bool:
        """Whether, with these values, the options that are marked `Grows` do so."""
        return False

    def value_of(self, option: "Option") -> Any:
        value: Any = self
        for name in option.path:
            value = getattr(value, name)
        return value

    def marked(self, mark: type) -> dict[str, Any]:
        """The values of the options that carry `mark`, by name."""
        options = options_marked(type(self), mark)
        return {name: self.value_of(option) for name, option in options.items()}


@cache
def canonical(name: str) -> str:
    """The one form of a name: `--max-tokens` and `max_tokens` both give `max_tokens`."""
    return name.lstrip("-").replace("-", "_")


@dataclass(frozen=True)
class Option:
    """One declared option. The dry run asks about it thousands of times, so answers are cached."""

    path: tuple[str, ...]
    """The names of its groups, and then its own."""
    field: FieldInfo

    @cached_property
    def name(self) -> str:
        return ".".join(self.path)

    @property
    def spelling(self) -> str:
        """The name as the docs write it: `--max-tokens`, or `training.lr` in a group."""
        if len(self.path) > 1:
            return self.name
        return "--" + self.name.replace("_", "-")

    def written_with(self, value: object) -> str:
        """The option and a value, as a command line has them."""
        if len(self.path) > 1:
            return f"{self.spelling}={value}"
        return f"{self.spelling} {value}"

    @cached_property
    def names(self) -> tuple[str, ...]:
        """Its name, followed by the others that it is known by."""
        others = self.mark(AlsoCalled)
        if others:
            return (self.name, *others.names)
        return (self.name,)

    @property
    def default(self) -> Any:
        """The default value, which is None for an option that is required."""
        if self.field.is_required():
            return None
        return self.field.default

    @cached_property
    def kinds(self) -> tuple[str, ...]:
        """The kinds of data that its path may hold. Empty if it names no input and no output."""
        reads, writes = self.mark(Reads), self.mark(Writes)
        if writes:
            return (writes.kind,)
        if reads:
            return reads.kinds
        return ()

    @property
    def is_switch(self) -> bool:
        return self.field.annotation is bool

    @cached_property
    def is_mapping(self) -> bool:
        kinds = (self.field.annotation, *get_args(self.field.annotation))
        return any(get_origin(kind) is dict for kind in kinds)

    @cached_property
    def _marks(self) -> dict[type, Any]:
        return {type(mark): mark for mark in reversed(self.field.metadata)}

    def mark(self, kind: type[Mark]) -> Mark | None:
        """Its mark of this class, if it has one."""
        return self._marks.get(kind)


def _walk(model: type[Options], prefix: tuple[str, ...]) -> Iterator[Option]:
    for name, field in model.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, Options):
            yield from _walk(field.annotation, (*prefix, name))
        elif not field.exclude:
            yield Option((*prefix, name), field)


@cache
def options_of(model: type[Options]) -> tuple[Option, ...]:
    """All options of a declaration, including those in its groups."""
    return tuple(_walk(model, ()))


@cache
def options_marked(model: type[Options], kind: type[object]) -> dict[str, Option]:
    """By name, the options that have a mark of the class `kind`."""
    return {option.name: option for option in options_of(model) if option.mark(kind)}


@cache
def options_by_name(model: type[Options]) -> dict[str, Option]:
    """Each option under every name that it has."""
    return {name: option for option in options_of(model) for name in option.names}


@cache
def find_option(model: type[Options], name: str) -> Option | None:
    """The option that `name` sets, whole or, as in `rope_parameters.factor`, by one of its keys."""
    known, name = options_by_name(model), canonical(name)
    if name in known:
        return known[name]
    outer = known.get(name.rpartition(".")[0])
    if outer and outer.is_mapping:
        return outer
    return None
