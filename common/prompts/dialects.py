"""Rewrite other notations of messages and tools as those of OpenAI's chat API.

These are Anthropic's content blocks, the items of the Responses API, pairs of a question and its
answer, and the transcripts of Glaive's function calling sets.
"""

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

from ..errors import BrokenRowError
from .columns import ROLE_FIELDS, Fields, decoded, fields_of
from .content import Message, as_list, text_of
from .tools import MAX_DEPTH

_PAIR_FIELDS = (
    ("human", "assistant"),
    ("user", "assistant"),
    ("human", "gpt"),
    ("user", "bot"),
    ("input", "output"),
    ("question", "answer"),
    ("prompt", "response"),
)
_RESPONSES_ITEMS = ("function_call", "function_call_output", "reasoning")
_WRAPPING_FIELDS = ("type", "cache_control")
_SPEAKERS = {"USER": "user", "ASSISTANT": "assistant", "FUNCTION RESPONSE": "tool"}
_SPEAKER = re.compile(rf"^({'|'.join(_SPEAKERS)}): ?", re.M)
_QUOTED_ARGUMENTS = re.compile(r"""("arguments":\s*)'(.*)'(\s*\})$""", re.S)
_PYTHON_TYPES = {
    "str": "string",
    "int": "integer",
    "float": "number",
    "bool": "boolean",
    "list": "array",
    "tuple": "array",
    "set": "array",
    "dict": "object",
}


def _call(item: dict[str, Any], id_field: str, arguments_field: str) -> dict[str, object]:
    function = {"name": item.get("name"), "arguments": item.get(arguments_field)}
    return {"id": item.get(id_field), "function": function}


def _has_type(part: object, kind: str) -> bool:
    return isinstance(part, dict) and part.get("type") == kind


def _from_blocks(message: Message) -> Iterator[Message]:
    """Anthropic has calls among an answer's content, and their results among a user's."""
    calls, results, rest = [], [], []
    for block in message["content"]:
        if _has_type(block, "tool_use"):
            calls.append(_call(block, "id", "input"))
        elif _has_type(block, "tool_result"):
            result = {"content": block.get("content"), "tool_call_id": block.get("tool_use_id")}
            results.append({"role": "tool", **result})
        else:
            rest.append(block)
    yield from results
    if calls:
        yield message | {"content": rest, "tool_calls": calls}
    elif rest or not results:
        yield message | {"content": rest}


def _from_pair(item: object) -> list[object]:
    """The two messages of a question and its answer. Anything else stays as it is."""
    if isinstance(item, list) and len(item) == 2:
        return [{"role": "user", "content": item[0]}, {"role": "assistant", "content": item[1]}]
    if not isinstance(item, dict):
        return [item]
    fields = fields_of(item)
    if fields.keys().isdisjoint(ROLE_FIELDS):
        for question, answer in _PAIR_FIELDS:
            if question in fields and (answer in fields or answer in item):
                pair = _from_pair([fields[question], fields.get(answer)])
                if "system" in fields:
                    pair.insert(0, {"role": "system", "content": fields["system"]})
                return pair
    return [item]


def _add_item(messages: list[Any], item: dict[str, Any], answer: Message | None) -> Message | None:
    """Add an item of the Responses API, which has one for each piece of an answer.

    `answer` is the message that the item before it belongs to. The result is that of this item.
    """
    if item.get("type") == "function_call_output":
        result = {"content": item.get("output"), "tool_call_id": item.get("call_id")}
        messages.append({"role": "tool", **result})
        return None
    if answer is None:
        answer = {"role": "assistant"}
        messages.append(answer)
    if item.get("type") == "function_call":
        answer["tool_calls"] = [*answer.get("tool_calls", ()), _call(item, "call_id", "arguments")]
    else:
        thought = text_of(item.get("content") or item.get("summary") or "", "the reasoning")
        answer["reasoning"] = f"{answer.get('reasoning', '')}\n{thought}".removeprefix("\n")
    return answer


def _from_items(items: list[Any]) -> list[object]:
    messages: list[Any] = []
    answer: Message | None = None
    for item in items:
        if isinstance(item, dict) and item.get("type") in _RESPONSES_ITEMS:
            answer = _add_item(messages, item, answer)
        elif not (isinstance(item, dict) and item.get("role") == "assistant"):
            messages.append(item)
            answer = None
        elif answer and "content" not in answer:
            answer["content"] = item.get("content")
        else:
            answer = {"role": "assistant", "content": item.get("content")}
            messages.append(answer)
    return messages


def as_chat_messages(items: list[object]) -> list[object]:
    """A list of messages in any notation, in that of OpenAI's chat API."""
    messages: list[object] = []
    has_items = False
    for item in items:
        if not isinstance(item, dict):
            messages += _from_pair(item)
        elif item.get("role") or item.get("from"):
            if isinstance(item.get("content"), list):
                messages += _from_blocks(item)
            else:
                messages.append(item)
        else:
            has_items = has_items or item.get("type") in _RESPONSES_ITEMS
            messages += _from_pair(item)
    if has_items:
        return _from_items(messages)
    return messages


def from_fields(lists: dict[str, object]) -> list[object]:
    """The messages of {"from": [...], "value": [...]}."""
    rows = itertools.zip_longest(*map(as_list, lists.values()))
    return [dict(zip(lists, row, strict=True)) for row in rows]


def logged_answer(response: object) -> list[object]:
    """The messages of a logged response, of OpenAI's chat or Responses API, or of Anthropic's."""
    if isinstance(response, dict):
        response = decoded(response.get("body", response))
    if not isinstance(response, dict):
        return []
    choices = response.get("choices")
    if isinstance(choices, list) and choices and isinstance(choices[0], dict):
        return [choices[0].get("message") or {"role": "assistant", "text": choices[0].get("text")}]
    if isinstance(response.get("output"), list):
        return list(response["output"])
    if response.get("role") == "assistant":
        return [response]
    return []


def is_transcript(value: object) -> bool:
    return isinstance(value, str) and bool(_SPEAKER.match(value.lstrip()))


def from_transcript(text: str) -> list[object]:
    """The messages of a text in which each turn starts a line with `USER:` or the like."""
    messages: list[object] = []
    pieces = _SPEAKER.split(text.lstrip())
    for speaker, turn in zip(pieces[1::2], pieces[2::2], strict=True):
        content = turn.strip().removesuffix("<|endoftext|>").rstrip()
        message: Message = {"role": _SPEAKERS[speaker], "content": content}
        before, marker, call = content.partition("<functioncall>")
        if marker and speaker == "ASSISTANT":
            call = _QUOTED_ARGUMENTS.sub(r"\1\2\3", call.removesuffix("</functioncall>").strip())
            message |= {"content": before.strip(), "tool_calls": call.replace("\\'", "'")}
        messages.append(message)
    return messages


def transcript_system(text: str) -> Fields:
    """A transcript's `system` column as its own words, and the `tools` that follow them as JSON."""
    text = text.removeprefix("SYSTEM:").strip()
    words, brace, rest = text.partition("\n{")
    rest, tools = (brace + rest).strip(), []
    while rest:
        try:
            tool, end = json.JSONDecoder().raw_decode(rest)
        except (ValueError, RecursionError):
            return {"system": text}
        tools.append(tool)
        rest = rest[end:].lstrip()
    return {"system": words.strip(), "tools": tools}


def _without_nulls(value: object, depth: int = 0) -> Any:
    if depth > MAX_DEPTH:
        raise BrokenRowError(f"`tools` nests more than {MAX_DEPTH} levels")
    if isinstance(value, dict):
        return {k: _without_nulls(v, depth + 1) for k, v in value.items() if v is not None}
    return value


def _as_schema(parameters: dict[str, Any]) -> dict[str, object]:
    """xLAM lists parameters by name, with Python's types, such as `List[int], optional`."""
    properties, required = {}, []
    for name, described in parameters.items():
        kind = str(described.get("type", "")).lower()
        first_word = re.split(r"\W", kind)[0]
        properties[name] = described | {"type": _PYTHON_TYPES.get(first_word, "string")}
        if "optional" not in kind and "default" not in described:
            required.append(name)
    return {"type": "object", "properties": properties, "required": required}


def _as_function(tool: dict[str, Any], lists_parameters: bool) -> dict[str, Any]:
    function = tool.get("function")
    if not isinstance(function, dict):
        names = {"input_schema": "parameters"}
        function = {names.get(k, k): v for k, v in tool.items() if k not in _WRAPPING_FIELDS}
    parameters = function.get("parameters")
    if not isinstance(parameters, dict):
        return function
    properties = parameters.get("properties")
    # Parquet gives every tool the parameters of all the others, as nulls.
    if isinstance(properties, dict) and None in properties.values():
        return dict(_without_nulls(function))
    if lists_parameters and all(isinstance(each, dict) for each in parameters.values()):
        return function | {"parameters": _as_schema(parameters)}
    return function


def as_functions(value: object, lists_parameters: bool, remarks: list[str]) -> object:
    """A request's tools as functions. `lists_parameters` says that the row may be xLAM's."""
    value = decoded(value)
    if not isinstance(value, list | dict):
        return value
    functions = []
    for tool in map(decoded, as_list(value)):
        if not isinstance(tool, dict):
            functions.append(tool)
        elif _is_built_in(tool):
            remarks.append("a tool that is built into a provider's API is left out")
        else:
            functions.append(_as_function(tool, lists_parameters))
    return functions


def _is_built_in(tool: dict[str, Any]) -> bool:
    is_described = any(tool.get(name) for name in ("function", "parameters", "input_schema"))
    return not is_described and tool.get("type") not in (None, "function")
