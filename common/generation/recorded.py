"""Tokenise a conversation whose answers were written elsewhere."""

from dataclasses import dataclass
from functools import cache

from ..errors import BrokenRowError
from ..formats.conversations import Conversation
from ..notices import warn
from ..prompts.content import Message, media_in, plain_text
from ..prompts.prompt_set import Prompt
from ..prompts.tools import bare, settings_of
from ..targets.chat import Chat
from ..targets.templating.answers import SWITCHES, message_of
from ..targets.templating.losses import TemplateLossError, loss_of_tools, unlisted_tool
from ..targets.templating.writing import write_answer
from .replies import answer_slots

# So many answers are rendered each with its whole history, which costs little.
_FIRST_ANSWERS = 4


@cache
def _warn_once(chat: Chat, text: str) -> None:
    """Once for each `chat`, and so for each step."""
    warn(text)


def _written_answers(messages: list[Message]) -> list[int]:
    slots = answer_slots(messages)
    return [at for at in slots if messages[at]["content"].strip() or "tool_calls" in messages[at]]


def require_answer(messages: list[Message]) -> None:
    if not _written_answers(messages):
        raise BrokenRowError("it has no assistant turn; prompts must go through the query first")


def _with_reasoning_settled(messages: list[Message], chat: Chat) -> list[Message]:
    """The target writes reasoning only if its template lets it, so the two must agree."""
    answers = [chat.answers.parts(m) for m in messages if m["role"] == "assistant"]
    if not any(answer.reasoning.strip() for answer in answers) or not chat.answers.switch:
        return messages
    named = [name for name in SWITCHES if chat.arguments.get(name) is False]
    named += [name for name in chat.answers.switch if name in chat.arguments]
    if not named:
        return [messages[0] | {"template_arguments": dict(chat.answers.switch)}, *messages[1:]]
    _warn_once(
        chat, f"chat_template_kwargs sets {named[0]}, so the reasoning in the rows is left out"
    )
    settled = []
    for message in messages:
        if message["role"] == "assistant":
            message = message | message_of("", chat.answers.parts(message).rest)
            message.pop("reasoning_content", None)
        settled.append(message)
    return settled


def _require_tools(messages: list[Message], chat: Chat) -> None:
    """A template that writes calls and lists no tools, as DeepSeek's, does so in a server too."""
    if not messages[0].get("tools") or chat.answers.lists_tools:
        return
    name = unlisted_tool("", messages, lists_tools=False)
    if name and not chat.answers.writes_calls:
        raise loss_of_tools(name)
    if name:
        _warn_once(
            chat, "the chat template ignores `tools`, so recorded calls follow no list of tools"
        )


@dataclass(frozen=True)
class _Step:
    """The tokens by which one more answer extends a sample."""

    between: list[int]
    answer: list[int]


class _Tokeniser:
    """Builds one conversation's samples, in time that is linear in their length.

    Each answer follows the prompt that a server would build. To render every such prompt would be
    quadratic, so while a sample only grows, its next turns come from excerpts of the conversation.
    One whole prompt then confirms them all.
    """

    def __init__(self, prompt: Prompt, chat: Chat, max_length: int) -> None:
        self._chat, self._max_length = chat, max_length
        # Calls are numbered here, so that an excerpt gives them the ids that the whole does.
        self._written = chat.with_call_ids(_with_reasoning_settled(prompt.messages, chat))
        self._history, self._last_question = [], []
        question = 0
        for at, message in enumerate(self._written):
            if message["role"] == "user":
                question = at
            if message["role"] == "assistant":
                message = message | chat.answers.as_history(message)
            self._history.append(message)
            self._last_question.append(question)
        self._slots = _written_answers(self._written)
        self._first_question = next(at for at, m in enumerate(self._history) if m["role"] == "user")
        self._trusts_excerpts = not media_in(self._history)
        self.conversation = Conversation(prompt.id, prompt.key, self._history, source=prompt.source)

    def _excerpt(self, first: int, number: int) -> list[Message]:
        """The instructions, a question, and what lies from the answer `first` up to `number`."""
        start, end = self._slots[max(first, 0)], self._slots[number]
        question = self._history[self._last_question[start]]
        messages = [*self._history[: self._first_question], question, *self._history[start:end]]
        messages[0] = bare(messages[0]) | {"template_arguments": settings_of(self._history)}
        return messages

    def _write(self, history: list[Message], number: int) -> tuple[str, str]:
        return write_answer(self._chat.answers, history, self._written[self._slots[number]])

    def _step(self, number: int) -> _Step | None:
        """None if the template rewrites the answer before this one."""
        before = "".join(self._write(self._excerpt(number - 2, number - 1), number - 1))
        prompt, answer = self._write(self._excerpt(number - 2, number), number)
        if not prompt.startswith(before):
            return None
        between = self._chat.encode_after(before, prompt[len(before) :])
        return _Step(between, self._chat.encode_after(prompt, answer))

    def _extend(self, first: int) -> int:
        """Add answers from `first` on while they extend the last sample, and give their count."""
        ids = list(self.conversation.samples[-1].input_ids)
        steps: list[_Step] = []
        while first + len(steps) < len(self._slots) and len(ids) < self._max_length:
            step = self._step(first + len(steps))
            if step is None:
                break
            steps.append(step)
            ids += step.between + step.answer
        if not steps:
            return 0
        prompt = self._chat.history_ids(self._history[: self._slots[first + len(steps) - 1]])
        if prompt + steps[-1].answer != ids:
            self._trusts_excerpts = False
            return 0
        for step in steps:
            self.conversation.extend(step.between, step.answer)
        return len(steps)

    def _add(self, number: int) -> int:
        """Add an answer after its whole history, and give the length of that."""
        history = self._history[: self._slots[number]]
        ids = self._chat.history_ids(history)
        answer = self._chat.encode_after(*self._write(history, number))
        self.conversation.add_turn(ids, answer, len(history))
        return len(ids)

    def _count(self, number: int) -> None:
        """Add an answer that will be cut off. Only its own tokens need be exact, for the counts."""
        between = self._history[self._slots[number - 1] + 1 : self._slots[number]]
        answer = self._write(self._excerpt(number - 1, number), number)
        self.conversation.extend(
            self._chat.encode("\n".join(map(plain_text, between))), self._chat.encode_after(*answer)
        )

    def _follows_question(self, number: int) -> bool:
        return number == 0 or self._last_question[self._slots[number]] > self._slots[number - 1]

    def run(self) -> None:
        number = 0
        while number < len(self._slots):
            length, follows_question = self._add(number), self._follows_question(number)
            number += 1
            if length >= self._max_length:
                # Within a loop of calls, the next question may drop reasoning and so make room.
                while number < len(self._slots) and (
                    follows_question or not self._follows_question(number)
                ):
                    self._count(number)
                    number += 1
            elif number >= _FIRST_ANSWERS and self._trusts_excerpts:
                number += self._extend(number)


def tokenise(prompt: Prompt, chat: Chat, max_length: int) -> Conversation:
    """The conversation's samples. Past `max_length` they only tell how much a cut would lose."""
    if prompt.problem:
        raise BrokenRowError(prompt.problem)
    try:
        _require_tools(prompt.messages, chat)
        tokeniser = _Tokeniser(prompt, chat, max_length)
        tokeniser.run()
    except TemplateLossError as error:
        raise error.at(prompt.place) from None
    return tokeniser.conversation
