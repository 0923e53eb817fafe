"""Turn a row of any known shape into chat messages, without altering its text."""

import itertools
import re
from dataclasses import dataclass
from typing import Any

from ..errors import BrokenRowError
from . import columns, dialects
from .columns import Fields, decoded, fields_of, has_roles, shown
from .content import Attached, Message, media_in, parts_of, plain_text, text_of
from .question import joined_question
from .request import request_of
from .text import undecodable_at
from .tools import tools_in
from .turns import messages_of, with_answer_slots

# Beside a list of messages, an `answer` is what a grader expects, and no turn.
_REPLY_COLUMNS = ("output", "response", "completion")
_ANSWER_COLUMNS = (*_REPLY_COLUMNS, "answer", "solution", "generated_solution", "targets")
_MATH_ANSWER_COLUMNS = ("solution", "generated_solution", *_ANSWER_COLUMNS)
_ALTERNATING_COLUMNS = (*columns.DIALOGUE_COLUMNS, "data")
_LIST_COLUMNS = (*columns.CHAT_COLUMNS, *_ALTERNATING_COLUMNS)
_ASKED_COLUMNS = ("instruction", "prompt", "question")
_SETTINGS_COLUMNS = ("model_parameters", "optional_params")
_TEXT_BLOCKS = re.compile(r"""\[\{["']type["']: ?["']text["']""")
_SPEED_BENCH_PLACEHOLDER = "FULL BENCHMARK DATA SHOULD BE FETCHED FROM THE SOURCE"
_LITELLM_REDACTED, _LITELLM_TRUNCATED = "redacted-by-litellm", "... (litellm_truncated"


@dataclass(frozen=True)
class ParsedRow:
    messages: list[Message]
    category: str
    request: dict[str, Any]
    """The settings of a logged request, such as its temperature."""
    remarks: tuple[str, ...] = ()
    """What the user should know about how it was read. Rows of one shape have the same words."""


class _Reading:
    """The reading of one row. It keeps track of the columns that were used."""

    def __init__(self, row: Fields, column: str | None) -> None:
        self.row, self.is_chosen = row, bool(column)
        if column:
            self.fields, self.column = columns.named_column(row, column)
        else:
            self.fields, self.column = columns.usual_column(row)
        self._gather_fields()
        self.used = {self.column}
        self.remarks: list[str] = []
        self.attached = Attached(self.fields)

    def _gather_fields(self) -> None:
        """Put beside the prompt what some sets keep elsewhere."""
        fields = self.fields
        for name in _SETTINGS_COLUMNS:
            settings = name in fields and decoded(fields[name])
            if isinstance(settings, dict):
                self.fields = fields_of(settings) | fields
        if self.column == "instruction" and has_roles(fields.get("input")):
            self.fields, self.column = {"system": fields["instruction"]} | fields, "input"
        if self.column in _LIST_COLUMNS and dialects.is_transcript(fields[self.column]):
            system = text_of(fields.get("system", ""), "`system`")
            others = {name: value for name, value in fields.items() if name != "system"}
            self.fields = fields_of(dialects.transcript_system(system)) | others

    def _listed(self) -> list[object] | None:
        """The entries of the prompt's column, unless it is one turn."""
        value = self.fields[self.column]
        if isinstance(value, dict) and columns.is_by_field(value):
            return dialects.from_fields(value)
        if self.column in _LIST_COLUMNS:
            if dialects.is_transcript(value):
                return dialects.from_transcript(str(value))
            value = decoded(value)
            if isinstance(value, list):
                return value
            if isinstance(value, str) and self.is_chosen and self.column in _ALTERNATING_COLUMNS:
                return None
            raise BrokenRowError(
                f"{shown(self.column)} must be a list, or a list written as JSON, "
                f"not {_instead_of_a_list(value)}"
            )
        if isinstance(value, list) and all(isinstance(turn, str) for turn in value):
            return value
        listed = decoded(value)
        if isinstance(listed, list) and has_roles(listed):
            return listed
        if isinstance(listed, str) and columns.STARTS_AS_MESSAGES.match(listed):
            self.remarks.append(
                f"{shown(self.column)} starts as a list of messages, but is not valid JSON, so it "
                "is used as text"
            )
        return None

    def _conversation(self, entries: list[object]) -> list[Message]:
        """An entry that is no message is a turn's text."""
        are_texts = all(isinstance(entry, str) for entry in entries)
        if are_texts and self.column in _ALTERNATING_COLUMNS:
            self.remarks.append(
                f"the texts of {shown(self.column)} are read as user and assistant in turn; if all "
                "are the user's, call the column `turns`"
            )
            roles = itertools.cycle(("user", "assistant"))
            entries = [{"role": next(roles), "content": entry} for entry in entries]
        elif are_texts or self.column == "turns":
            entries = [_as_message(entry) for entry in entries]
        return messages_of(entries, self.attached)

    def _question(self) -> Message:
        asked = self.fields[self.column]
        if not self.is_chosen:
            asked = joined_question(self.fields, self.column, self.used, self.remarks)
        return {"role": "user", "content": self.attached.content(asked, shown(self.column))}

    def _history(self) -> list[Message]:
        for name in columns.HISTORY_COLUMNS:
            if name in self.fields and name != self.column:
                entries = decoded(self.fields[name])
                if isinstance(entries, list) and all(isinstance(e, list | dict) for e in entries):
                    self.used.add(name)
                    return messages_of(entries, self.attached)
        return []

    def _answer(self, names: tuple[str, ...]) -> list[Message]:
        """The answer in a column of its own, beside the prompt or beside its request."""
        for fields in (self.fields, self.row):
            for name in names:
                if name in fields and name != self.column:
                    return self._answer_in(fields[name])
        if "tools" in self.fields and self.column == "query" and "answers" in self.fields:
            calls = {"role": "assistant", "tool_calls": self.fields["answers"]}
            return messages_of([calls], self.attached)
        return []

    def _answer_in(self, value: object) -> list[Message]:
        # An answer may be JSON itself, so only what is surely a response is taken apart.
        inner = value
        if isinstance(value, str) and '"assistant"' in value and self.column not in _ASKED_COLUMNS:
            inner = decoded(value)
        entries = dialects.logged_answer(inner)
        if isinstance(inner, list) and has_roles(inner):
            entries = inner
        if not entries and isinstance(value, str):
            return [{"role": "assistant", "content": text_of(value, "the answer")}]
        try:
            answer = messages_of(entries, self.attached)
        except BrokenRowError:
            self.remarks.append("the logged response cannot be read, so the row has no answer")
            return []
        if any(message["role"] not in ("assistant", "tool") for message in answer):
            return []
        return answer

    def turns(self) -> list[Message]:
        entries = self._listed()
        names: tuple[str, ...] = _REPLY_COLUMNS
        if entries is None:
            messages = [*self._history(), self._question()]
            names = _ANSWER_COLUMNS
            if self.column == "problem":
                names = _MATH_ANSWER_COLUMNS
        else:
            messages = self._conversation(entries)
        is_open = bool(messages) and messages[-1]["role"] in ("user", "tool")
        messages = with_answer_slots(messages)
        if is_open:
            if messages[-1]["role"] == "assistant":
                messages.pop()
            messages += self._answer(names)
        if messages and messages[-1]["role"] in ("user", "tool"):
            messages.append({"role": "assistant", "content": ""})
        return messages

    def add_system(self, messages: list[Message]) -> None:
        for name in columns.SYSTEM_COLUMNS:
            system = self.fields.get(name)
            if not system or name == self.column or columns.is_empty(system):
                continue
            if isinstance(system, dict):
                system = system.get("parts", system)
            elif isinstance(system, str) and _TEXT_BLOCKS.match(system):
                system = decoded(system)
            if name == "instructions" and self.column not in columns.INPUT_COLUMNS:
                continue
            if messages[0]["role"] != "system":
                messages.insert(0, {"role": "system", "content": text_of(system, shown(name))})
                self.used.add(name)
            return

    def add_tools(self, messages: list[Message]) -> None:
        """Tools are kept on the first message, so that they go wherever the conversation does."""
        own = [message.pop("tools") for message in messages if "tools" in message]
        listed = self.fields.get("tools") or self.fields.get("functions")
        if not listed and "metadata" in self.fields and any("tool_calls" in m for m in messages):
            metadata = decoded(self.fields["metadata"])
            listed = isinstance(metadata, dict) and metadata.get("tools")
        tools = []
        if listed and listed != "{}" and not columns.is_empty(listed):
            functions = dialects.as_functions(listed, self.column == "query", self.remarks)
            tools = tools_in({"tools": functions})
        if tools or own:
            messages[0]["tools"] = tools or own[0]

    def remark_on_text(self, messages: list[Message]) -> None:
        texts = [plain_text(message) for message in messages]
        fields = self.fields
        if fields is not self.row:
            fields = columns.prose_columns(self.row) | fields
        for name in columns.unused_columns(fields, self.used, texts, self.is_chosen):
            self.remarks.append(
                f"the column {shown(name)} holds text that is not used; the prompt is "
                f"{shown(self.column)}, and `column` names another"
            )
        if "previous_response_id" in self.fields:
            self.remarks.append("the turns before `previous_response_id` are not in the row")
        for text in texts:
            if _LITELLM_TRUNCATED in text:
                self.remarks.append(
                    "LiteLLM cut the text short when it logged it; raise its "
                    "MAX_STRING_LENGTH_PROMPT_IN_DB"
                )

    def category(self) -> str:
        category = str(self.row.get("category", self.fields.get("category", "")))
        if undecodable_at(category) is None:
            return category
        self.remarks.append("`category` is not valid Unicode, and has ? for that; save it as UTF-8")
        return category.encode(errors="replace").decode()


def _instead_of_a_list(value: object) -> str:
    if isinstance(value, str):
        return f"the text {value[:40]!a}, which is no valid JSON"
    return type(value).__name__


def _as_message(turn: object) -> object:
    if isinstance(turn, dict):
        return turn
    return {"role": "user", "content": turn}


def _refuse_lone_input(row: dict[object, object]) -> None:
    """Beside an instruction, `input` is only what the instruction is about."""
    for key, value in row.items():
        name = str(key).strip().lower()
        if name == "instruction" or (name in _ASKED_COLUMNS and value == ""):
            raise BrokenRowError(
                f"no prompt: `{name}` is empty; if `input` is the prompt, name it with `column`"
            )


def _check_prompt(message: Message) -> None:
    text = plain_text(message).strip()
    if not text and not media_in([message]):
        raise BrokenRowError("a user turn is empty")
    if text.startswith(_SPEED_BENCH_PLACEHOLDER):
        raise BrokenRowError(
            "a user turn is SPEED-Bench's placeholder for text that its files do not hold; fill "
            "those in with its own preparation script, and use what that writes"
        )
    if text == _LITELLM_REDACTED:
        raise BrokenRowError("LiteLLM logged no text; turn its `turn_off_message_logging` off")


def parse_row(value: object, column: str | None = None) -> ParsedRow:
    """Read a data row. `column` names its prompt, and may be nested, as `body.messages` is.

    An answer that the row lacks is an empty assistant turn.
    """
    if isinstance(value, str):
        value, column = {"prompt": value}, None
    elif isinstance(value, list):
        value, column = {"messages": value}, None
    if not isinstance(value, dict):
        raise BrokenRowError(f"a row must be an object or text, not {type(value).__name__}")
    reading = _Reading(fields_of(value), column)
    if not column and reading.column == "input" and isinstance(reading.row.get("input"), str):
        _refuse_lone_input(value)
    messages = reading.turns()
    prompts = [message for message in messages if message["role"] == "user"]
    if not prompts:
        raise BrokenRowError("there is no user turn")
    if reading.attached.has_media and not media_in(messages):
        prompts[0]["content"] = [*reading.attached.rest(), *parts_of(prompts[0])]
    for prompt in prompts:
        _check_prompt(prompt)
    reading.add_system(messages)
    reading.add_tools(messages)
    reading.remark_on_text(messages)
    category, request = reading.category(), request_of(reading.fields)
    return ParsedRow(messages, category, request, tuple(dict.fromkeys(reading.remarks)))


def to_messages(value: object) -> list[Message]:
    return parse_row(value).messages
