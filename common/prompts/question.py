"""Join a question and the columns beside it, such as its context, into the text of one turn."""

import string

from .columns import (
    CHOICE_COLUMNS,
    CONTEXT_COLUMNS,
    INPUT_COLUMNS,
    QUESTION_COLUMNS,
    Fields,
    decoded,
    has_roles,
    is_empty,
    shown,
)
from .content import text_of

# What to do, what it is about, and what is asked.
_ORDER = (*QUESTION_COLUMNS[:2], *CONTEXT_COLUMNS, *QUESTION_COLUMNS[2:], *INPUT_COLUMNS)
_PIECES = frozenset((*_ORDER, *CHOICE_COLUMNS))


def _texts(value: object) -> list[str]:
    """A list of texts as it is, and nothing for anything else."""
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return value
    return []


def _as_text(value: object) -> object:
    """A piece as text or as text parts. It is empty if the piece is something else."""
    if isinstance(value, str):
        return value
    if is_empty(value):
        return ""
    if isinstance(value, int | float) and value and not isinstance(value, bool):
        return str(value)
    if _texts(value):
        return "\n\n".join(_texts(value))
    if isinstance(value, list) and all(isinstance(p, dict) and "text" in p for p in value):
        return value
    return ""


def _choices(fields: Fields) -> tuple[list[str], list[str]]:
    """The answers of a multiple-choice question, and the columns that they are from."""
    if fields.keys().isdisjoint(CHOICE_COLUMNS):
        return [], []
    for name in CHOICE_COLUMNS[:2]:
        value = decoded(fields.get(name))
        if isinstance(value, dict):
            value = value.get("text") or list(value.values())
        if 0 < len(_texts(value)) <= len(string.ascii_uppercase):
            return _texts(value), [name]
    names = [name for name in CHOICE_COLUMNS[2:] if name in fields]
    return [str(fields[name]) for name in names], names


def joined_question(fields: Fields, column: str, used: set[str], remarks: list[str]) -> object:
    """The content of the user's turn. The columns that went into it are added to `used`."""
    asked = fields[column]
    if len(_PIECES.intersection(fields)) < 2 or column not in _ORDER:
        return asked
    if isinstance(asked, list) and not _as_text(asked):
        return asked
    pieces = {column: asked}
    for name in _ORDER:
        if name not in fields or name == column or has_roles(fields[name]):
            continue
        text = text_of(_as_text(fields[name]), shown(name))
        if _belongs(name, text, column, text_of(asked, shown(column))):
            pieces[name] = text
            if name in QUESTION_COLUMNS:
                remarks.append(
                    f"{shown(column)} and {shown(name)} are joined into one user turn; to use only "
                    "one, name it with `column`"
                )
    choices, names = _choices(fields)
    if len(pieces) == 1 and not choices:
        return asked
    text = "\n\n".join(text_of(pieces[name], shown(name)) for name in _ORDER if name in pieces)
    are_listed = "\n" in text and all(choice in text for choice in choices)
    if choices and not are_listed:
        text += "\n\n" + "\n".join(map("{}. {}".format, string.ascii_uppercase, choices))
    used.update(pieces, names)
    return text


def _belongs(name: str, text: str, column: str, asked: str) -> bool:
    """Whether the `text` of the column `name` adds something to what `column` has `asked`."""
    if column == "instruction" and name in ("input", "context"):
        return bool(text)
    # Some sets also have the instruction in a template of their own, under `prompt`.
    if name == "prompt" and asked.strip() in text:
        return False
    return text.strip() not in asked
