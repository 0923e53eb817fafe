"""A row's columns: their usual names, the one that holds the prompt, and those left unused."""

import ast
import json
import re
from collections.abc import Collection, Iterable, Mapping
from functools import lru_cache
from typing import Any

from ..errors import BrokenRowError

Fields = dict[str, object]

# Each list is in the order in which its names are tried.
CHAT_COLUMNS = ("messages", "conversations", "conversation", "turns")
MAIN_COLUMNS = (*CHAT_COLUMNS, "instruction", "prompt", "question")
"""The names that mean a prompt wherever they stand. The others may also be a title, or metadata."""
DIALOGUE_COLUMNS = ("chat", "dialog", "dialogue", "utterances", "contents")
QUESTION_COLUMNS = (
    *("instruction", "prompt", "question", "problem", "problem_statement", "query"),
    *("user_prompt", "user_message"),
)
INPUT_COLUMNS = ("input", "inputs")
CONTEXT_COLUMNS = ("context", "contexts", "passage")
CHOICE_COLUMNS = ("choices", "options", *(f"choice_{letter}" for letter in "abcd"))
HISTORY_COLUMNS = ("history", "chat_history")
SYSTEM_COLUMNS = (
    *("system", "system_prompt", "system_message", "instructions"),
    *("system_instruction", "systeminstruction"),
)
REQUEST_COLUMNS = (
    *("body", "request", "request_body", "proxy_server_request", "params", "payload", "kwargs"),
    "responses_create_params",
)
ROLE_FIELDS = ("role", "from", "speaker", "author")

_PROMPT_COLUMNS = tuple(
    dict.fromkeys((*MAIN_COLUMNS, *DIALOGUE_COLUMNS, *QUESTION_COLUMNS, *INPUT_COLUMNS))
)
_COMPANIONS = (*INPUT_COLUMNS, *CONTEXT_COLUMNS, *CHOICE_COLUMNS, *HISTORY_COLUMNS)
_TEXT_COLUMNS = frozenset(
    (*_PROMPT_COLUMNS, *_COMPANIONS, *SYSTEM_COLUMNS, "text", "document", "documents", "article")
)
# Answers are replaced by the target's, and the rest describes a row and is no part of it.
_NO_PROMPT_NAME = re.compile(
    r"answer|respon|output|solution|completion|target|reference|chosen|rejected|generat|label"
    r"|explanation|rationale|reason|think|thought|feedback|critique|intent|knowledge|categor"
    r"|licen[sc]e|source|title|topic|agent|header|error|meta|config|template|tool|function"
    r"|image|video|audio|(^|_)(id|ids|url|path|tags?|tests?|name|model|stop|notes?|comments?)(_|$)"
)
_PROSE_WORDS, _PROSE_CHARACTERS = 6, 20
_LONGEST_LITERAL = 2**20
_MOST_WRAPPERS = 3
_STARTS_AS_JSON = re.compile(r"\s*[\[{]")
STARTS_AS_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|from|content|value)["']\s*:""", re.I)


class NoPromptError(BrokenRowError):
    """The row has no column of prompts at all."""


def fields_of(value: Mapping[Any, object]) -> Fields:
    """The filled fields, by lower-case name. Tables pad the others with null or nothing."""
    return {
        str(name).strip().lower(): item for name, item in value.items() if item not in (None, "")
    }


@lru_cache(maxsize=256)
def shown(name: str) -> str:
    """A column's name for a message."""
    return "`" + name[:60].encode(errors="replace").decode() + "`"


def decoded(cell: object) -> object:
    """The list or the object that a cell holds as text, or else the cell as it is.

    It may be JSON, or Python's notation, which pandas writes to CSV.
    """
    if not isinstance(cell, str) or not _STARTS_AS_JSON.match(cell):
        return cell
    try:
        return json.loads(cell)
    except (ValueError, RecursionError):
        if len(cell) > _LONGEST_LITERAL or "'" not in cell[:200]:
            return cell
    try:
        value = ast.literal_eval(cell)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return cell
    # NumPy prints a list without commas, and Python would join its texts into one.
    if repr(value) != cell.strip():
        return cell
    return value


def has_roles(value: object) -> bool:
    """Whether `value` is a list of messages."""
    if not isinstance(value, list):
        return False
    for item in value:
        if isinstance(item, dict):
            if item.get("role") or not fields_of(item).keys().isdisjoint(ROLE_FIELDS):
                return True
            if item.get("type") == "human":
                return True
    return False


def names_prompts(names: Iterable[str], column: str | None = None) -> bool:
    """Whether a table with this header holds prompts: in `column`, or under a usual name."""
    header = {name.strip().lower() for name in names}
    if column:
        levels = column.strip().lower().split(".")
        return any(".".join(levels[:count]) in header for count in range(1, len(levels) + 1))
    return not header.isdisjoint((*_PROMPT_COLUMNS, *REQUEST_COLUMNS))


def _found(fields: Fields) -> str:
    return ", ".join(map(ascii, (name[:60] for name in list(fields)[:10]))) or "nothing"


def _level(value: object, reached: str) -> Fields:
    """The fields of one level of a nested column. Those of a list are named by their index."""
    value = decoded(value)
    if isinstance(value, list):
        value = dict(enumerate(value))
    if not isinstance(value, dict):
        raise BrokenRowError(f"{shown(reached)} must be an object, or an object written as JSON")
    return fields_of(value)


def named_column(fields: Fields, column: str) -> tuple[Fields, str]:
    """The fields of the object that holds `column`, such as `body.messages`, and its name there."""
    rest, reached = column.strip().lower(), ""
    while rest not in fields:
        levels = rest.split(".")
        starts = (".".join(levels[:count]) for count in range(1, len(levels)))
        start = next((name for name in starts if name in fields), None)
        if start is None:
            raise NoPromptError(
                f"no prompt: the column {shown(column)} is missing or empty; "
                f"{reached or 'the row'} has {_found(fields)}"
            )
        reached = f"{reached}.{start}".removeprefix(".")
        fields, rest = _level(fields[start], reached), rest.removeprefix(f"{start}.")
    if "." in rest:
        # A flattened table has `body.tools` beside `body.messages`.
        prefix = rest[: rest.rindex(".") + 1]
        fields = {n.removeprefix(prefix): v for n, v in fields.items() if n.startswith(prefix)}
        rest = rest.removeprefix(prefix)
    inner = decoded(fields[rest])
    if isinstance(inner, dict) and not is_by_field(inner):
        return usual_column(fields_of(inner))
    return fields, rest


def is_empty(value: object) -> bool:
    """Whether a cell has no content. pandas writes a missing value as NaN."""
    return value in ([], {}) or value != value


def _only(names: list[str]) -> str | None:
    if len(names) > 1:
        raise BrokenRowError(
            f"{' and '.join(map(shown, names[:5]))} each hold a prompt; choose one with `column`"
        )
    return next(iter(names), None)


def is_by_field(value: object) -> bool:
    """Whether these are messages as `datasets` may give them: a list for each of their fields."""
    return isinstance(value, dict) and any(isinstance(value.get(n), list) for n in ROLE_FIELDS)


def _holds_prompt(name: str, value: object) -> bool:
    if name in CHAT_COLUMNS and isinstance(value, dict):
        return is_by_field(value)
    if name in CHAT_COLUMNS:
        return value not in ("[]", "{}") and not is_empty(value)
    if name in MAIN_COLUMNS:
        return not is_empty(value)
    if name in DIALOGUE_COLUMNS and isinstance(value, str) and not _STARTS_AS_JSON.match(value):
        return value.lstrip().startswith("USER:")
    return not is_empty(value) and isinstance(decoded(value), str | list)


def _among(fields: Fields, names: tuple[str, ...]) -> tuple[Fields, str] | None:
    for name in names:
        if name in fields and _holds_prompt(name, fields[name]):
            return fields, name
    return None


def _within(fields: Fields, names: tuple[str, ...], depth: int) -> tuple[Fields, str] | None:
    for name in names:
        inner = name in fields and decoded(fields[name])
        if isinstance(inner, dict) and depth < _MOST_WRAPPERS:
            found = _search(fields_of(inner), depth + 1)
            if found:
                return found
    return None


def _search(fields: Fields, depth: int) -> tuple[Fields, str] | None:
    """The prompt under a usual name, in a logged request, or in the only list of messages.

    A request comes before the less certain names, since a log's `query` may be that of its URL.
    """
    found = (
        _among(fields, MAIN_COLUMNS)
        or _within(fields, REQUEST_COLUMNS, depth)
        or _among(fields, _PROMPT_COLUMNS)
        or _within(fields, (*INPUT_COLUMNS, *CHAT_COLUMNS, *DIALOGUE_COLUMNS, "data"), depth)
    )
    if found:
        return found
    listed = _only([name for name, value in fields.items() if has_roles(decoded(value))])
    if listed:
        return fields, listed
    return None


def usual_column(fields: Fields) -> tuple[Fields, str]:
    """The fields of the object that holds the prompt, and the name of the prompt among them."""
    found = _search(fields, 0)
    if found:
        return found
    data = fields.get("data")
    # UltraChat's own files, and those tasks of LongBench that have no question.
    if fields.keys() == {"id", "data"} and isinstance(data, list) and data:
        return fields, "data"
    if {"context", "answers", "length"} <= fields.keys():
        return fields, "context"
    fix = "name another with `column`"
    if "role" in fields:
        fix = "this looks like one message, and a row must hold a whole conversation"
    raise NoPromptError(
        "no prompt: expected a column such as messages, conversations, turns, instruction, prompt, "
        f"question, problem or input, found {_found(fields)}; {fix}"
    )


@lru_cache(maxsize=256)
def _may_hold_prompts(names: tuple[str, ...], is_chosen: bool) -> tuple[str, ...]:
    """Those columns whose text would be missed. A user who chose a column has seen the others."""
    if is_chosen:
        return tuple(name for name in names if name in (*_COMPANIONS, *SYSTEM_COLUMNS))
    return tuple(n for n in names if n in _TEXT_COLUMNS or not _NO_PROMPT_NAME.search(n))


def _is_prose(text: str) -> bool:
    """Whether this is more than a label. Chinese and Japanese have no spaces to count."""
    if len(text) < _PROSE_CHARACTERS:
        return False
    return text.count(" ", 0, 1000) >= _PROSE_WORDS - 1 or not text.isascii()


def prose_columns(fields: Fields) -> Fields:
    """Of the columns around a logged request, those that may be a prompt themselves."""
    texts = {n: v for n, v in fields.items() if n in _TEXT_COLUMNS and isinstance(v, str)}
    return {name: text for name, text in texts.items() if _is_prose(text) and decoded(text) is text}


def _texts_in(value: object, depth: int = 0) -> list[str]:
    if isinstance(value, str):
        return [value.strip()]
    if isinstance(value, dict):
        value = [item for name, item in value.items() if name not in (*ROLE_FIELDS, "type")]
    if isinstance(value, list) and depth < _MOST_WRAPPERS:
        return [text for item in value[:8] for text in _texts_in(item, depth + 1)]
    return []


def unused_columns(
    fields: Fields, used: Collection[str], texts: list[str], is_chosen: bool
) -> list[str]:
    """The columns with text that may belong to the prompt, and that is in none of `texts`."""
    unused = []
    for name in _may_hold_prompts(tuple(fields), is_chosen):
        if name in used:
            continue
        value = decoded(fields[name])
        if name in _TEXT_COLUMNS or has_roles(value):
            own = _texts_in(value)
        elif isinstance(value, dict) and has_roles(value.get("messages")):
            own = _texts_in(value["messages"])
        elif isinstance(value, str | list):
            own = [text for text in _texts_in(value) if _is_prose(text)]
        else:
            continue
        if not all(any(text in whole for whole in texts) for text in own):
            unused.append(name)
    return unused
