"""Read one message, or a list of them, into the form that chat templates take."""

import json

from ..errors import BrokenRowError
from .columns import ROLE_FIELDS, Fields, fields_of
from .content import Attached, Message, split_reasoning, text_of
from .dialects import as_chat_messages
from .tools import calls_in, tools_in

_CALL_ROLES = ("function_call", "tool_call")
_ROLES = {
    "system": "system",
    "developer": "developer",
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "bard", "bing"), "assistant"),
    **dict.fromkeys(("ai", "chatbot", *_CALL_ROLES), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython", "environment"), "tool"),
    **dict.fromkeys(("tool_response", "function_response", "function-response"), "tool"),
}
_CONTENT_FIELDS = ("content", "value", "text", "parts", "message", "refusal")


def _first(fields: Fields, names: tuple[str, ...], otherwise: object) -> object:
    for name in names:
        if name in fields:
            return fields[name]
    return otherwise


def _role(fields: Fields) -> str:
    """The role as the row spells it. LangChain calls it a message's `type`."""
    role = str(_first(fields, ROLE_FIELDS, fields.get("type", ""))).strip().lower()
    if not role:
        found = ", ".join(ascii(name[:40]) for name in list(fields)[:10]) or "nothing"
        raise BrokenRowError(f"a message has no `role`, only {found}")
    if role not in _ROLES:
        raise BrokenRowError(f"a message has the unknown role {role[:40]!r}")
    return role


def _plain_message(value: dict[object, object], attached: Attached) -> Message | None:
    """The message, if it is only a role and a text. Most are, and need no more than this."""
    role, text = value.get("role") or value.get("from"), value.get("content") or value.get("value")
    if len(value) != 2 or not (isinstance(role, str) and isinstance(text, str)):
        return None
    if role in ("user", "human", "system"):
        return {"role": _ROLES[role], "content": attached.content(text, "a message")}
    if role in ("assistant", "gpt"):
        return {"role": "assistant", "content": text_of(text, "a message")}
    return None


def _any_message(fields: Fields, attached: Attached) -> Message:
    role, given = _role(fields), _first(fields, _CONTENT_FIELDS, "")
    if isinstance(given, dict) and (_ROLES[role] == "tool" or role in _CALL_ROLES):
        given = json.dumps(given, ensure_ascii=False, default=str)
    message: Message = {"role": _ROLES[role]}
    reasoning = fields.get("reasoning_content")
    if message["role"] == "assistant":
        reasoning, given = split_reasoning(fields, given)
        message["content"] = text_of(given, "a message")
    else:
        message["content"] = attached.content(given, "a message")
    if reasoning:
        message["reasoning_content"] = text_of(reasoning, "`reasoning_content`")
    calls = fields.get("tool_calls") or fields.get("function_call")
    if role in _CALL_ROLES:
        calls, message["content"] = message["content"], ""
    if calls and message["role"] == "assistant":
        message["tool_calls"] = calls_in(calls)
    if message["role"] == "tool":
        named = (name for name in ("tool_call_id", "name") if name in fields)
        message |= {name: text_of(fields[name], f"`{name}`") for name in named}
    if fields.get("tools") or fields.get("functions"):
        tools = tools_in(fields)
        if tools:
            message["tools"] = tools
    return message


def messages_of(items: list[object], attached: Attached) -> list[Message]:
    """A list of messages in any notation. `attached` has the media that they may refer to."""
    messages = []
    for item in as_chat_messages(items):
        if not isinstance(item, dict):
            raise BrokenRowError(f"a message must be an object, not {type(item).__name__}")
        messages.append(_plain_message(item, attached) or _any_message(fields_of(item), attached))
    return messages


def with_answer_slots(messages: list[Message]) -> list[Message]:
    """Add an empty answer after each user turn, if the row has no answer at all, as in MT-Bench."""
    for message in messages:
        if message["role"] == "assistant":
            return messages
    slotted = []
    for message in messages:
        slotted.append(message)
        if message["role"] == "user":
            slotted.append({"role": "assistant", "content": ""})
    return slotted
