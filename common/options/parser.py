"""Parse a step's arguments. The job and the dry run both come through here."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Annotated, Any, Generic, TypeVar

from pydantic import TypeAdapter, ValidationError

from ..errors import StepError, closest
from .declaration import (
    SCRATCH,
    SCRATCH_VARIABLE,
    EngineFlag,
    FromEnvironment,
    Option,
    Options,
    Writes,
    canonical,
    find_option,
    options_by_name,
    options_marked,
    options_of,
)

Model = TypeVar("Model", bound=Options)

SWITCH_VALUES = ("true", "false", "yes", "no", "on", "off", "1", "0")


@dataclass(frozen=True)
class Problem:
    """A fault in the arguments.

    `source` is the index of the word at fault, or the name of the environment variable.
    """

    code: str
    message: str
    fix: str = ""
    source: int | str | None = None


@dataclass
class Parsed(Generic[Model]):
    """The result of parsing.

    `options` is None if there are problems. `values` are as given, and `sources` say where.
    """

    options: Model | None = None
    problems: list[Problem] = field(default_factory=list)
    values: dict[str, Any] = field(default_factory=dict)
    sources: dict[str, int | str] = field(default_factory=dict)
    engine_words: list[int] = field(default_factory=list)
    settled: dict[str, Any] = field(default_factory=dict)
    """The typed value or the default of each option that is not at fault, even if others are."""
    repeats: dict[int, str] = field(default_factory=dict)
    """The words that give an option a second, different value, with that option's spelling."""


def is_flag(word: str) -> bool:
    return word.startswith("-") and word.lstrip("-")[:1].isalpha() and " " not in word.split("=")[0]


def _loose(text: str) -> object:
    """Read a value inside a mapping, which has no declared type: as JSON, or else as text."""
    if text in ("True", "False"):
        return text == "True"
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


class _Parser(Generic[Model]):
    def __init__(self, model: type[Model], words: Sequence[str]) -> None:
        self.model, self.words = model, words
        self.parsed: Parsed[Model] = Parsed()
        self.values = self.parsed.values
        # The options whose fault is reported already, and must not be reported again.
        self.excused: set[str] = set()

    def _problem(self, code: str, message: str, fix: str, source: int | str | None) -> None:
        self.parsed.problems.append(Problem(code, message, fix, source))

    def read_environment(self, environment: Mapping[str, str]) -> None:
        scratch = environment.get(SCRATCH_VARIABLE, SCRATCH)
        for name, option in options_marked(self.model, Writes).items():
            default = option.field.default
            if str(default).startswith(SCRATCH):
                self.values[name] = scratch + default.removeprefix(SCRATCH)
        for name, option in options_marked(self.model, FromEnvironment).items():
            variable = option.mark(FromEnvironment)
            if variable and environment.get(variable.name):
                self._set(option, name, environment[variable.name], variable.name)

    def read_words(self) -> None:
        split = -1
        if self.model.separator != "never" and "--" in self.words:
            split = self.words.index("--")
        elif self.model.separator == "required":
            self._problem(
                "missing-separator",
                "the arguments lack the `--` that parts the engine's flags from the step's",
                "add `--` after the engine's flags, before --data",
                None,
            )
            return
        at = 0
        while at < len(self.words):
            if at == split:
                at += 1
            else:
                at += self._read_one(at, for_engine=at < split)

    def _read_one(self, at: int, for_engine: bool) -> int:
        """Read the setting that starts at word `at`, and give the number of its words."""
        word = self.words[at]
        name, equals, value = word.partition("=")
        following = "--"
        if at + 1 < len(self.words):
            following = self.words[at + 1]
        has_next = following != "--" and not is_flag(following)
        is_setting = bool(equals) or is_flag(word)
        option = None
        if is_setting:
            option = find_option(self.model, name)
        if for_engine and not (option and option.mark(EngineFlag)):
            self.parsed.engine_words.append(at)
            return 1
        if not is_setting:
            fix = "quote a value that holds spaces, and put a flag before it"
            self._problem("bad-argument", f"unexpected argument {word!r}", fix, at)
            return 1
        if option is None:
            self._unknown(at, name)
            # The next word is taken for the unknown flag's value, and is not reported too.
            if has_next and not equals:
                return 2
            return 1
        if equals:
            self._set(option, name, value, at)
            return 1
        if option.is_switch and following.lower() not in SWITCH_VALUES:
            self._set(option, name, "true", at)
            return 1
        if not has_next:
            self.excused.add(option.name)
            self._problem("bad-argument", f"{name} needs a value", f"write {name} VALUE", at)
            return 1
        self._set(option, name, following, at)
        return 2

    def _unknown(self, at: int, name: str) -> None:
        known = options_by_name(self.model)
        leaves = {full.rpartition(".")[2]: full for full in known}
        match = leaves.get(canonical(name).rpartition(".")[2]) or closest(canonical(name), known)
        fix = "the script's --help lists its options"
        if match:
            self.excused.add(known[match].name)
            fix = f"did you mean {known[match].spelling}?"
        self._problem("unknown-argument", f"unknown option {name}", fix, at)

    def _set(self, option: Option, name: str, text: str, source: int | str) -> None:
        earlier = self.parsed.sources.get(option.name)
        self.parsed.sources[option.name] = source
        if not option.is_mapping:
            if isinstance(earlier, int) and self.values[option.name] != text:
                self.parsed.repeats[int(source)] = option.spelling
            self.values[option.name] = text
            return
        given = _loose(text)
        if canonical(name) not in option.names:
            given = {name.rpartition(".")[2]: given}
        if isinstance(given, dict):
            self.values[option.name] = self.values.get(option.name, {}) | given
        else:
            fix = f"""write {option.spelling} '{{"key": "value"}}'"""
            self._problem("bad-argument", f"{name} must be a JSON object", fix, source)

    def validate(self) -> None:
        nested: dict[str, Any] = {}
        for option in options_of(self.model):
            group = nested
            for name in option.path[:-1]:
                group = group.setdefault(name, {})
            if option.name in self.values:
                group[option.path[-1]] = self.values[option.name]
        if self.model.separator != "never":
            nested["engine_flags"] = [self.words[at] for at in self.parsed.engine_words]
        try:
            options = self.model.model_validate(nested)
        except ValidationError as failure:
            for error in failure.errors():
                self._invalid(".".join(map(str, error["loc"])), error["type"], error["msg"])
            settled = dict(self._one_by_one())
        else:
            self.parsed.options = None if self.parsed.problems else options
            settled = {option.name: options.value_of(option) for option in options_of(self.model)}
        self.parsed.settled = {name: v for name, v in settled.items() if name not in self.excused}

    def _one_by_one(self) -> Iterator[tuple[str, Any]]:
        for option in options_of(self.model):
            declared = option.field
            if option.name in self.values:
                kind: Any = Annotated[(declared.annotation, None, *declared.metadata)]
                with suppress(ValidationError):
                    yield option.name, TypeAdapter(kind).validate_python(self.values[option.name])
            elif not declared.is_required():
                yield option.name, declared.default

    def _invalid(self, name: str, kind: str, reason: str) -> None:
        option = find_option(self.model, name)
        reason = reason.removeprefix("Value error, ")
        if option is None:
            # A rule over several options. A misspelt one, reported already, may be its cause.
            if not self.excused:
                self._problem("missing-argument", reason, "add it to the arguments", None)
        elif kind != "missing":
            self.excused.add(option.name)
            message = f"{option.spelling} cannot be {self.values.get(option.name)!r:.200}"
            fix = reason.replace("Input should be", "it must be").partition(", unable to")[0]
            self._problem("bad-argument", message, fix, self.parsed.sources.get(option.name))
        elif option.name not in self.excused:
            variable = option.mark(FromEnvironment)
            what = option.spelling
            if variable:
                what = f"the environment variable {variable.name}"
            self._problem("missing-argument", f"{what} is required", _purpose(option), None)


def _purpose(option: Option) -> str:
    text = option.field.description or ""
    return f"set it to {text[:1].lower()}{text[1:].rstrip('.')}"


def parse(
    model: type[Model], words: Sequence[str], environment: Mapping[str, str]
) -> Parsed[Model]:
    """Read `--flag value`, `--flag=value` and `group.name=value`. The last mention wins."""
    parser = _Parser(model, words)
    parser.read_environment(environment)
    parser.read_words()
    if not any(problem.code == "missing-separator" for problem in parser.parsed.problems):
        parser.validate()
    return parser.parsed


def cannot_run(what: str) -> str:
    return f"{what} is planned and checked, but cannot run in this version of draftline"


class UsageError(StepError):
    exit_status = 2


def parse_or_fail(
    model: type[Model], words: Sequence[str], environment: Mapping[str, str]
) -> Model:
    parsed = parse(model, words, environment)
    if parsed.options is None:
        lines = (": ".join(filter(None, (p.message, p.fix))) for p in parsed.problems)
        raise UsageError("bad-argument", "\n".join(lines))
    unsupported = model.unsupported(parsed.settled)
    if unsupported:
        raise UsageError("not-supported", "\n".join(map(cannot_run, unsupported.values())))
    return parsed.options
