"""The settings that a logged request brings with it, in the form of OpenAI's chat API."""

import json
import math
import re
from collections.abc import Callable, Mapping
from typing import Any

from ..errors import BrokenRowError

MAX_DEPTH = 64
"""Of a `response_format` or a `tool_choice`. A schema takes two levels for each of its own."""
_HIGHEST_TEMPERATURE = 2
_NO_LIMIT = -1
_SHOWN_CHARACTERS = 60
_NO_VALUE = ("", "NA", "N/A", "NAN", "NULL")
# Anthropic and Mistral say `any`.
_CHOICES = {"auto": "auto", "none": "none", "required": "required", "any": "required"}


def _refusal(name: str, wanted: str, value: object) -> BrokenRowError:
    return BrokenRowError(f"`{name}` must be {wanted}, not {value!a:.{_SHOWN_CHARACTERS}}")


def _check_depth(name: str, value: object, depth: int = 0) -> None:
    if depth > MAX_DEPTH:
        raise BrokenRowError(f"`{name}` nests more than {MAX_DEPTH} levels")
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            _check_depth(name, item, depth + 1)


def _typed_cell(text: str) -> float | str | None:
    """A cell that is no JSON, as a spreadsheet writes it."""
    if text.upper() in _NO_VALUE:
        return None
    # Three digits after the comma may be thousands.
    if re.fullmatch(r"[0-9],[0-9]{1,2}|0,[0-9]+", text):
        return float(text.replace(",", "."))
    return text


def _decoded(name: str, value: object) -> Any:
    """A field as plain JSON. A CSV cell holds it as text, and pandas writes NaN for none."""
    if isinstance(value, str):
        try:
            value = json.loads(value)
        except RecursionError:
            raise BrokenRowError(f"`{name}` nests more than {MAX_DEPTH} levels") from None
        except ValueError:
            return _typed_cell(str(value).strip())
    if isinstance(value, float) and math.isnan(value):
        return None
    _check_depth(name, value)
    try:
        return json.loads(json.dumps(value, allow_nan=False))
    except (TypeError, ValueError):
        raise _refusal(name, "plain JSON", value) from None


def _number_up_to(highest: float) -> Callable[[str, Any], float]:
    def read(name: str, value: Any) -> float:
        if type(value) not in (int, float) or not 0 <= value <= highest:
            raise _refusal(name, f"a number from 0 to {highest}", value)
        return float(value)

    return read


def _token_limit(name: str, value: Any) -> int | None:
    if value == _NO_LIMIT:
        return None
    if type(value) not in (int, float) or value < 1 or value != int(value):
        raise _refusal(name, "a whole number of at least 1", value)
    return int(value)


def _tool_choice(name: str, value: Any) -> str | dict[str, Any]:
    given = value
    if not isinstance(value, dict):
        given = {"type": value}
    kind, function = given.get("type"), given.get("function") or given
    if isinstance(kind, str) and kind in _CHOICES:
        return _CHOICES[kind]
    if kind == "allowed_tools":
        return dict(given)
    if isinstance(function, dict) and isinstance(function.get("name"), str):
        return {"type": "function", "function": {"name": function["name"]}}
    raise _refusal(name, "auto, none, required, or an object that names a function", value)


def _response_format(name: str, value: Any) -> dict[str, Any]:
    given = value
    if not isinstance(value, dict):
        given = {"type": value}
    kind = given.get("type")
    if kind in ("text", "json_object"):
        return {"type": kind}
    if kind == "structural_tag":
        return dict(given)
    if kind != "json_schema":
        raise _refusal(name, "of the type text, json_object or json_schema", value)
    # The Responses API has these keys beside `type`.
    described = given.get("json_schema") or given
    if not (isinstance(described, dict) and isinstance(described.get("schema"), dict)):
        raise BrokenRowError(f"`{name}` lacks its schema, an object under `json_schema.schema`")
    kept = {key: described[key] for key in ("name", "description", "strict") if described.get(key)}
    return {"type": kind, kind: {"name": "response", **kept, "schema": described["schema"]}}


# By field: the setting that it gives, and its reader. Of two for one setting, the later wins.
_FIELDS: dict[str, tuple[str, Callable[[str, Any], object]]] = {
    "temperature": ("temperature", _number_up_to(_HIGHEST_TEMPERATURE)),
    "top_p": ("top_p", _number_up_to(1)),
    "max_tokens": ("max_tokens", _token_limit),
    "max_completion_tokens": ("max_tokens", _token_limit),
    "tool_choice": ("tool_choice", _tool_choice),
    "response_format": ("response_format", _response_format),
}


def request_of(fields: Mapping[str, object]) -> dict[str, Any]:
    """The settings among `fields`, which are those of the object that holds a row's messages."""
    request = {}
    for name, (setting, read) in _FIELDS.items():
        if name not in fields:
            continue
        value = _decoded(name, fields[name])
        if value is not None:
            value = read(name, value)
        if value is not None:
            request[setting] = value
    return request
