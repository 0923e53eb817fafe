"""Turn a row of any known shape into chat messages, without altering its text."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from ..errors import BrokenRowError
from .content import Attached, Message, media_in, parts_of, plain_text, text_of
from .tools import calls_in, tools_in

_CHAT_COLUMNS = ("messages", "conversations", "conversation")
_PROMPT_COLUMNS = ("instruction", "prompt", "question")
_ANSWER_COLUMNS = ("output", "response", "completion", "answer")
_COLUMNS = (*_CHAT_COLUMNS, "turns", *_PROMPT_COLUMNS)
_ROLES = {
    "system": "system",
    "developer": "developer",
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "bard", "bing"), "assistant"),
    "function_call": "assistant",
    **dict.fromkeys(("tool", "function", "observation"), "tool"),
}


def names_prompts(columns: Iterable[str]) -> bool:
    return any(column.strip().lower() in _COLUMNS for column in columns)


def fields_of(value: Mapping[Any, object]) -> dict[str, object]:
    """The filled fields, by lower-case name. Tables pad the others with null or nothing."""
    return {
        str(name).strip().lower(): item for name, item in value.items() if item not in (None, "")
    }


def _list(value: object, column: str) -> list[object]:
    if isinstance(value, str):
        try:
            value = json.loads(value)  # A CSV cell holds a list as JSON.
        except (ValueError, RecursionError):
            raise BrokenRowError(f"`{column}` must be a list, or a list written as JSON") from None
    if not isinstance(value, list):
        raise BrokenRowError(f"`{column}` must be a list, not {type(value).__name__}")
    return value


def _message(value: object, attached: Attached) -> Message:
    if not isinstance(value, dict):
        raise BrokenRowError(f"a message must be an object, not {type(value).__name__}")
    fields = fields_of(value)
    role = str(fields.get("role", fields.get("from"))).strip().lower()
    if role not in _ROLES:
        raise BrokenRowError(f"a message has the unknown role {role[:40]!r}")
    given = fields.get("content", fields.get("value", ""))
    if isinstance(given, dict) and (_ROLES[role] == "tool" or role == "function_call"):
        given = json.dumps(given, ensure_ascii=False, default=str)
    message: Message = {"role": _ROLES[role]}
    if message["role"] == "assistant":
        message["content"] = text_of(given, "a message")
    else:
        message["content"] = attached.content(given, "a message")
    reasoning = fields.get("reasoning_content")
    if reasoning:
        message["reasoning_content"] = text_of(reasoning, "`reasoning_content`")
    calls = fields.get("tool_calls") or fields.get("function_call")
    if role == "function_call":
        calls, message["content"] = message["content"], ""
    if calls and message["role"] == "assistant":
        message["tool_calls"] = calls_in(calls)
    if message["role"] == "tool":
        named = (name for name in ("tool_call_id", "name") if name in fields)
        message |= {name: text_of(fields[name], f"`{name}`") for name in named}
    tools = tools_in(fields)
    if tools:
        message["tools"] = tools
    return message


def _with_answer_slots(messages: list[Message]) -> list[Message]:
    """Add an empty answer after each user turn, if the row has no answer at all, as in MT-Bench."""
    if any(message["role"] == "assistant" for message in messages):
        return messages
    slotted = []
    for message in messages:
        slotted.append(message)
        if message["role"] == "user":
            slotted.append({"role": "assistant", "content": ""})
    return slotted


def _single_turn(fields: dict[str, object], column: str, attached: Attached) -> list[Message]:
    asked, given = fields[column], fields.get("input", fields.get("context"))
    if column == "instruction" and given:
        asked = text_of(asked, "`instruction`") + "\n\n" + text_of(given, "`input`")
    prompt = attached.content(asked, f"`{column}`")
    answer = next((fields[name] for name in _ANSWER_COLUMNS if name in fields), "")
    if not isinstance(answer, str):
        answer = ""
    return [
        {"role": "user", "content": prompt},
        {"role": "assistant", "content": text_of(answer, "the answer")},
    ]


def _listed_turn(turn: object, attached: Attached) -> Message:
    """An entry of a list of turns, which is a whole message or a user's text."""
    if isinstance(turn, dict):
        return _message(turn, attached)
    return _message({"role": "user", "content": turn}, attached)


def _turns(fields: dict[str, object], attached: Attached) -> list[Message]:
    column = next((name for name in _COLUMNS if name in fields), None)
    if column is None:
        found = ", ".join(map(ascii, list(fields)[:10])) or "nothing"
        raise BrokenRowError(f"no prompt: expected one of {', '.join(_COLUMNS)}, found {found}")
    value = fields[column]
    # The Hub's copy of MT-Bench keeps its turns under `prompt`.
    if column == "turns" or (isinstance(value, list) and all(type(turn) is str for turn in value)):
        return [_listed_turn(turn, attached) for turn in _list(value, column)]
    if column in _CHAT_COLUMNS or (isinstance(value, list) and _has_roles(value)):
        return [_message(message, attached) for message in _list(value, column)]
    return _single_turn(fields, column, attached)


def _has_roles(items: list[object]) -> bool:
    return any(isinstance(item, dict) and {"role", "from"} & set(fields_of(item)) for item in items)


def to_messages(value: object) -> list[Message]:
    """A data row as chat messages. An answer that the row lacks is an empty assistant turn."""
    if isinstance(value, str):
        value = {"prompt": value}
    elif isinstance(value, list):
        value = {"messages": value}
    if not isinstance(value, dict):
        raise BrokenRowError(f"a row must be an object or text, not {type(value).__name__}")
    fields = fields_of(value)
    attached = Attached(fields)
    messages = _with_answer_slots(_turns(fields, attached))
    prompts = [message for message in messages if message["role"] == "user"]
    if not prompts:
        raise BrokenRowError("there is no user turn")
    if not media_in(messages):
        unplaced = attached.rest()
        if unplaced:
            prompts[0]["content"] = [*unplaced, *parts_of(prompts[0])]
    if not all(plain_text(each).strip() or media_in([each]) for each in prompts):
        raise BrokenRowError("a user turn is empty")
    if messages[-1]["role"] in ("user", "tool"):
        messages.append({"role": "assistant", "content": ""})
    system = fields.get("system", fields.get("system_prompt"))
    if system and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": text_of(system, "`system`")})
    # Tools are kept on the first message, so that they go wherever the conversation does.
    own = [message.pop("tools") for message in messages if "tools" in message]
    tools = tools_in(fields) or (own and own[0])
    if tools:
        messages[0]["tools"] = tools
    return messages
