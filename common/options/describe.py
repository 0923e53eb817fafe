"""Describe declared options to people: as `--help`, and as a table for the docs."""

import json
import textwrap

from .declaration import (
    Content,
    Elastic,
    EngineFlag,
    FromEnvironment,
    Inherits,
    Option,
    Options,
    Planned,
    Reads,
    options_of,
)


def _default(option: Option) -> str:
    if option.field.is_required():
        return "required"
    value = option.field.get_default(call_default_factory=True)
    if value in (None, {}, ""):
        return ""
    if isinstance(value, str):
        return f"`{value}`"
    return f"`{json.dumps(value)}`"


def _spelling(name: str) -> str:
    if "." in name:
        return name
    return "--" + name.replace("_", "-")


def _meaning(option: Option, model: type[Options]) -> str:
    notes = [option.field.description or ""]
    others = option.names[1:]
    if others:
        notes.append(f"Also `{'`, `'.join(map(_spelling, others))}`.")
    variable = option.mark(FromEnvironment)
    if variable:
        notes.append(f"Or set `{variable.name}`.")
    if option.mark(EngineFlag) and model.separator == "required":
        notes.append("Stands before `--`.")
    inherits = option.mark(Inherits)
    if inherits and model.follows_the_query:
        name = (inherits.name or option.name).replace("_", "-")
        notes.append(f"In a recipe it follows the query's `--{name}`.")
    if option.mark(Planned) == Planned():
        notes.append("Cannot run yet.")
    return " ".join(notes)


def help_text(model: type[Options]) -> str:
    lines = [model.__doc__ or "", ""]
    for option in options_of(model):
        heading = f"  {option.spelling}"
        if _default(option):
            heading += f"  ({_default(option)})"
        lines.append(heading)
        lines += textwrap.wrap(
            _meaning(option, model), 96, initial_indent=" " * 6, subsequent_indent=" " * 6
        )
    return "\n".join(lines).replace("`", "")


def markdown_table(model: type[Options]) -> str:
    lines = ["| Option | Default | Meaning |", "| --- | --- | --- |"]
    for option in options_of(model):
        name = f"`{option.spelling}`"
        if option.mark(Content) or option.mark(Elastic) or option.mark(Reads):
            name += " †"
        cells = (name, _default(option) or "none", _meaning(option, model))
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)
