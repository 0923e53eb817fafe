"""Messages in the form that a template wants: vLLM's form, unless the template cannot use that."""

import hashlib
import itertools
import json
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from ...prompts.content import Message, plain_text
from ...prompts.tools import Call
from . import probes
from .probes import Render, after, attempt

_SHORT_ID = 9
Ids = Literal["given", "short", "named"]
_KINDS_OF_IDS: tuple[Ids, ...] = ("given", "short", "named")


@dataclass(frozen=True)
class CallForm:
    """How a template takes tool calls. The defaults are what vLLM hands to every template."""

    arguments_as_text: bool = False
    null_content: bool = False
    """It renders calls only in a message whose content is null."""
    ids: Ids = "given"
    """Mistral demands nine letters or digits. Kimi reads the function's name from the id."""
    named_results: bool = False
    """A result must name its function."""

    def _id(self, call: Call, number: int) -> str:
        given: str = call.get("id") or f"call{number:05}"
        prefix = f"functions.{call['function']['name']}:"
        if self.ids == "named" and not given.startswith(prefix):
            return f"{prefix}{number}"
        if self.ids != "short":
            return given
        # vLLM keeps the end of a long id for Mistral's own encoder.
        if len(given) >= _SHORT_ID and given[-_SHORT_ID:].isalnum():
            return given[-_SHORT_ID:]
        return hashlib.sha256(given.encode()).hexdigest()[:_SHORT_ID]

    def _call(self, call: Call, number: int) -> Call:
        function = call["function"]
        if self.arguments_as_text:
            as_text = json.dumps(function["arguments"], ensure_ascii=False)
            function = function | {"arguments": as_text}
        return {"id": self._id(call, number), "type": "function", "function": function}

    def apply(self, messages: Sequence[Message]) -> list[Message]:
        """Each call gets an id. A result that names none belongs to the next call in order."""
        formed, numbers = [], itertools.count()
        waiting: deque[Call] = deque()
        by_given_id: dict[str, Call] = {}
        for message in messages:
            if message.get("tool_calls"):
                calls = [self._call(call, next(numbers)) for call in message["tool_calls"]]
                pairs = zip(message["tool_calls"], calls, strict=True)
                by_given_id = {given["id"]: call for given, call in pairs if "id" in given}
                waiting = deque(calls)
                message = message | {"tool_calls": calls}
                if self.null_content:
                    message["content"] = None
            elif message["role"] == "tool" and waiting:
                call = by_given_id.get(message.get("tool_call_id", ""), waiting.popleft())
                message = message | {"tool_call_id": call["id"]}
                if self.named_results:
                    message.setdefault("name", call["function"]["name"])
            formed.append(message)
        return formed


def _render_in(form: CallForm, render: Render, messages: Sequence[Message], open_turn: bool) -> str:
    return render(form.apply(messages), open_turn)


def call_form_of(render: Render) -> CallForm:
    """The first form in which the template writes a call's name and arguments."""
    exchange = [probes.ASKED_WITH_TOOLS, probes.CALLED, probes.RETURNED]
    # A template that prints an object where it expects JSON text shows Python's notation.
    as_python = repr({"key": probes.ARGUMENT})
    either = (False, True)
    for named, ids, null, as_text in itertools.product(either, _KINDS_OF_IDS, either, either):
        form = CallForm(as_text, null, ids, named)
        text = after(probes.QUESTION, attempt(partial(_render_in, form, render), exchange, True))
        call, found, _ = text.partition(probes.ARGUMENT)
        if found and probes.FUNCTION in call and as_python not in text:
            return form
    return CallForm()


def as_vllm_lists(tool: dict[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """A tool with the keys of OpenAI's API, in their order.

    vLLM gives null for a missing one. `defaults` are for a template that refuses that.
    """
    given = tool["function"]
    function = {key: given.get(key) for key in ("name", "description", "parameters")}
    function |= {key: value for key, value in defaults.items() if function[key] is None}
    if given.get("strict") is not None:
        function["strict"] = given["strict"]
    return {"type": "function", "function": function}


def without_developer(messages: Sequence[Message]) -> list[Message]:
    """As vLLM does for a template without that role: one system turn holds all instructions."""
    roles = ("system", "developer")
    texts = [plain_text(message) for message in messages if message["role"] in roles]
    system = {"role": "system", "content": "\n\n".join(filter(None, texts))}
    return [system, *(message for message in messages if message["role"] not in roles)]
