"""A row's tools and recorded calls, in the form that chat templates take."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from ..errors import BrokenRowError
from .content import Message, as_list, text_of

Call = dict[str, Any]
MAX_DEPTH = 32


def _check(value: object, what: str, depth: int = 0) -> None:
    """Refuse a JSON value that is nested too deeply, or that holds invalid text."""
    if depth > MAX_DEPTH:
        raise BrokenRowError(f"{what} nests more than {MAX_DEPTH} levels")
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if isinstance(value, list):
        for item in value:
            _check(item, what, depth + 1)
    elif not isinstance(value, int | float | None):
        text_of(value, what)


def _parsed(value: object, what: str) -> object:
    try:
        if isinstance(value, str):
            value = json.loads(value)
    except (ValueError, RecursionError):
        raise BrokenRowError(f"{what} is not valid JSON") from None
    _check(value, what)
    return value


def _functions(value: object, what: str) -> list[tuple[dict[str, Any], dict[str, Any]]]:
    """Each entry, and the function that it is or holds."""
    found = []
    for entry in as_list(_parsed(value, what)):
        function = None
        if isinstance(entry, dict):
            function = entry.get("function") or entry
        if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
            raise BrokenRowError(f"{what} must list functions, each with a name")
        found.append((entry, function))
    return found


def tools_in(fields: Mapping[str, object]) -> list[dict[str, Any]]:
    listed = _functions(fields.get("tools") or fields.get("functions") or [], "`tools`")
    return [{"type": "function", "function": function} for _, function in listed]


def call_of(name: str, arguments: dict[str, Any], call_id: object = None) -> Call:
    call: Call = {}
    if isinstance(call_id, str):
        call["id"] = call_id
    return call | {"type": "function", "function": {"name": name, "arguments": arguments}}


def calls_in(value: object) -> list[Call]:
    calls = []
    for entry, function in _functions(value, "a tool call"):
        arguments = _parsed(function.get("arguments") or {}, "a tool call's `arguments`")
        if not isinstance(arguments, dict):
            raise BrokenRowError("a tool call's `arguments` must be an object")
        calls.append(call_of(function["name"], arguments, entry.get("id")))
    return calls


def settings_of(messages: Sequence[Message]) -> dict[str, Any]:
    """A conversation's own arguments for the chat template, `tools` among them.

    They are kept on its first message, so that they go wherever the conversation does.
    """
    settings = dict(messages[0].get("template_arguments", {}))
    if "tools" in messages[0]:
        settings["tools"] = messages[0]["tools"]
    return settings


def bare(message: Message) -> Message:
    """The message without the settings of its conversation."""
    return {k: v for k, v in message.items() if k not in ("tools", "template_arguments")}


def for_a_server(message: Message) -> Message:
    """A message as OpenAI's API takes it, with each call's arguments as JSON text."""
    sent = bare(message)
    if "reasoning_content" in sent:
        # vLLM's /tokenize knows only the newer name.
        sent["reasoning"] = sent["reasoning_content"]
    calls = message.get("tool_calls")
    if calls:
        sent |= {"content": sent["content"] or None, "tool_calls": []}
        for call in calls:
            function = call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}
            sent["tool_calls"].append(call | {"function": function})
    return sent
