"""Have the target answer a batch of conversations, one round of turns at a time."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from ..data.conversations import Conversation
from ..data.messages import BrokenRowError, Message
from ..data.prompts import Prompt, Rejects
from ..engines.protocol import Request, Sampling
from ..errors import StepError
from ..targets.chat import Chat
from .declaration import SamplingOptions


def sampling_of(options: SamplingOptions, chat: Chat) -> Sampling:
    return Sampling(chat.stop_ids, options.temperature, options.top_p, options.top_k)


def answer_slots(messages: list[Message]) -> Iterator[int]:
    """Where the assistant answers a user, up to the first tool result: no one can replay that."""
    for at, message in enumerate(messages):
        if message["role"] == "tool":
            return
        asked = any(earlier["role"] == "user" for earlier in messages[:at])
        if message["role"] == "assistant" and asked and messages[at - 1]["role"] != "assistant":
            yield at


@dataclass(frozen=True)
class Turn:
    prompt: Prompt
    conversation: Conversation
    history: list[Message]
    request: Request


def _check_stored(turn: Turn, answer: list[int], supervised_before: list[int]) -> None:
    conversation = turn.conversation
    if conversation.samples[-1].input_ids != turn.request.prompt + answer:
        problem = "the stored token ids are not those that the target saw and generated"
    elif conversation.supervised_ids() != supervised_before + answer:
        problem = "the loss mask does not mark exactly the tokens that the target generated"
    else:
        return
    raise StepError("tokens-changed", f"{turn.prompt.place}: {problem}")


class Rounds:
    """Holds conversations while they grow. Ask for `next_turns`, and `record` their answers."""

    def __init__(
        self,
        prompts: Sequence[Prompt],
        chat: Chat,
        rejects: Rejects,
        *,
        max_tokens: int,
        max_length: int,
        seed: int,
    ) -> None:
        self._chat, self._rejects = chat, rejects
        self._max_tokens, self._max_length, self._seed = max_tokens, max_length, seed
        self.conversations = [Conversation(prompt.id, prompt.key) for prompt in prompts]
        self._open = list(zip(prompts, self.conversations, strict=True))
        self._round = 0
        self.planned = sum(len(list(answer_slots(prompt.messages))) for prompt in prompts)
        self.counts: Counter[str] = Counter(
            answers=0, answers_cut_short=0, turns_dropped=self._all_turns(prompts)
        )

    @staticmethod
    def _all_turns(prompts: Sequence[Prompt]) -> int:
        pairs = ((p.messages[at - 1], m) for p in prompts for at, m in enumerate(p.messages) if at)
        return sum(m["role"] == "assistant" != before["role"] for before, m in pairs)

    def _turn(self, prompt: Prompt, conversation: Conversation) -> Turn | None:
        slots = list(answer_slots(prompt.messages))
        if not slots:
            raise BrokenRowError("no assistant turn comes before the first tool result")
        if self._round >= len(slots):
            return None
        start = slots[self._round - 1] + 1 if self._round else 0
        # A second message of the old answer has no place after the new one.
        while self._round and prompt.messages[start]["role"] == "assistant":
            start += 1
        history = conversation.messages + prompt.messages[start : slots[self._round]]
        ids = self._chat.prompt_ids(history)
        if len(ids) >= self._max_length:
            raise BrokenRowError(f"{len(ids)} tokens leave no room within {self._max_length}")
        room = min(self._max_tokens, self._max_length - len(ids))
        request = Request(ids, room, hash((self._seed, prompt.id, self._round)))
        return Turn(prompt, conversation, history, request)

    def next_turns(self) -> list[Turn]:
        turns = []
        for prompt, conversation in self._open:
            try:
                if turn := self._turn(prompt, conversation):
                    turns.append(turn)
            except BrokenRowError as error:
                if not conversation.samples:
                    self._rejects.add(prompt.place, str(error))
        self._open = [(turn.prompt, turn.conversation) for turn in turns]
        self._round += 1
        return turns

    def record(self, turn: Turn, answer: list[int]) -> None:
        reply = {"role": "assistant", "content": self._chat.text(answer)}
        turn.conversation.messages = [*turn.history, reply]
        before = turn.conversation.supervised_ids()
        turn.conversation.add_turn(turn.request.prompt, answer)
        _check_stored(turn, answer, before)
        cut = answer[-1] not in self._chat.stop_ids
        self.counts.update(answers=1, answers_cut_short=int(cut), turns_dropped=-1)


def token_meter(expected: int, report: Callable[[float], None]) -> Callable[[int], None]:
    """Turns counts of new tokens into the fraction of `expected` that is done."""
    seen = 0

    def on_tokens(count: int) -> None:
        nonlocal seen
        seen += count
        report(min(seen / max(expected, 1), 0.99))

    return on_tokens
