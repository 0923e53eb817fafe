"""The target's answer as a message of the history, and whether the row's rest still fits it."""

from collections import Counter
from collections.abc import Iterator
from itertools import takewhile

from ..prompts.content import Message
from ..prompts.tools import Call, call_of, settings_of
from ..targets.chat import Chat
from ..targets.templating.answers import message_of
from ..targets.templating.reading import before_calls
from ..targets.tool_calls import find_calls, same_calls


def answer_slots(messages: list[Message]) -> Iterator[int]:
    """The indices of the messages in which the assistant answers a user, or a tool's result."""
    asked = False
    for at, message in enumerate(messages):
        if message["role"] == "assistant" and asked and messages[at - 1]["role"] != "assistant":
            yield at
        asked = asked or message["role"] == "user"


def _recorded_answer(messages: list[Message], slot: int) -> tuple[list[Message], str]:
    """The data row's own messages for the answer at `slot`, and the role after them, if any."""
    rest = messages[slot:]
    own = list(takewhile(lambda message: message["role"] == "assistant", rest))
    if len(rest) > len(own):
        return own, rest[len(own)]["role"]
    return own, ""


def _with_answers(messages: list[Message]) -> list[Message]:
    """Some templates refuse an empty answer. Any other gives a prompt with the same ending."""
    filled = []
    for message in messages:
        if message["role"] == "assistant" and not message.get("tool_calls"):
            message = message | {"content": "."}
        filled.append(message)
    return filled


def _in_order_of(made: Call, recorded: Call) -> Call:
    """The recorded call has the id and the values' types, and the target's has their order."""
    given = recorded["function"]["arguments"]
    arguments = {key: given[key] for key in made["function"]["arguments"] if key in given}
    return call_of(recorded["function"]["name"], arguments, recorded.get("id"))


def _calls_in(
    rest: str, chat: Chat, messages: list[Message], listed: list[Call]
) -> tuple[str, list[Call]]:
    """The text before an answer's calls, and those. The recorded ones are found in any notation."""
    if listed:
        before = before_calls(chat.answers, rest, message_of("", "", listed), settings_of(messages))
        if before is not None:
            return before, listed
    return find_calls(rest)


def reply_of(
    chat: Chat, messages: list[Message], number: int, tokens: list[int], counts: Counter[str]
) -> tuple[Message, bool]:
    """The answer as a message, and whether what the row has after it still fits."""
    slot = list(answer_slots(messages))[number]
    reasoning, rest = chat.read(_with_answers(messages[:slot]), tokens)
    reply = message_of(reasoning, chat.without_special_tokens(rest))
    recorded, following = _recorded_answer(messages, slot)
    if following != "tool" and "tools" not in messages[0]:
        return reply, True
    listed = [call for message in recorded for call in message.get("tool_calls", ())]
    before, made = _calls_in(rest, chat, messages, listed)
    if made:
        counts.update(tool_calls=len(made))
    if following != "tool" and not (made and following):
        return reply, True
    written = [call for message in recorded for call in find_calls(message["content"])[1]]
    if following != "tool" or not same_calls(made, listed or written):
        counts.update(["conversations_ended_at_a_tool_call"])
        return reply, False
    counts.update(tool_results_replayed=len(made))
    # A row that has its calls as text may be for a template that knows no others.
    if listed:
        content = chat.without_special_tokens(before).rstrip()
        reply = message_of(reasoning, content, list(map(_in_order_of, made, listed)))
    return reply, True
