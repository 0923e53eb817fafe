"""Made-up messages that show what a template does with each of their parts."""

from collections.abc import Callable, Sequence
from typing import Any

from ...errors import BrokenRowError
from ...prompts.content import Message
from ...prompts.tools import call_of

Render = Callable[[Sequence[Message], bool], str]
"""From messages to text. The flag asks for the generation prompt."""

# Words that no template writes by itself.
QUESTION, FOLLOW_UP, CONTENT, REASONING = "Zq1asked", "Zq2asked", "Zq3said", "Zq4thought"
FUNCTION, ARGUMENT, RESULT, CALL_ID = "zq5function", "Zq6argument", "Zq7result", "call_zq8longid"

_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
TOOL: dict[str, Any] = {
    "type": "function",
    "function": {"name": FUNCTION, "description": "Look it up.", "parameters": _PARAMETERS},
}
ASKED: Message = {"role": "user", "content": QUESTION}
ASKED_WITH_TOOLS: Message = ASKED | {"tools": [TOOL]}
ASKED_AGAIN: Message = {"role": "user", "content": FOLLOW_UP}
ANSWERED: Message = {"role": "assistant", "content": CONTENT}
CALLED: Message = {
    "role": "assistant",
    "content": "",
    "tool_calls": [call_of(FUNCTION, {"key": ARGUMENT}, CALL_ID)],
}
RETURNED: Message = {"role": "tool", "content": RESULT, "tool_call_id": CALL_ID}


def attempt(render: Render, messages: Sequence[Message], open_turn: bool) -> str:
    """The rendered text, or none if the template refuses these messages."""
    try:
        return render(messages, open_turn)
    except BrokenRowError:
        return ""


def after(word: str, text: str) -> str:
    """What follows the first `word` in `text`. Empty if it is not there."""
    return text.partition(word)[2]
