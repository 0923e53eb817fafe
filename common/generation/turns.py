"""Have the target answer conversations, each turn after the one before it."""

from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from ..engines.protocol import Answer, Constraints, Request, Sampling
from ..engines.table import EngineEntry
from ..errors import BrokenRowError, StepError
from ..formats.conversations import Conversation
from ..options.step import EngineStepOptions, SamplingOptions
from ..prompts.content import Message
from ..prompts.prompt_set import Prompt, Rejects
from ..targets.chat import Chat
from ..targets.target import Target
from ..targets.templating.losses import TemplateLossError
from .logged import RequestSettings
from .replies import answer_slots, reply_of

# vLLM's tokenizer modes that render the checkpoint's own template.
_TEMPLATE_MODES = ("auto", "hf", "slow")
_QUESTION_TOKENS, _QUESTION_TRIES = 128, 8
_TELLING_ANSWERS = 8


def chat_of(options: EngineStepOptions, target: Target, engine: EngineEntry) -> Chat:
    """What renders this step's conversations.

    That is the server, if vLLM is told to use an encoder of its own or if no template exists.
    """
    mode = engine.settings(options.engine_flags).get("tokenizer_mode", "auto")
    lacks_template = engine.is_server and not target.chat_template
    encoder = None
    if lacks_template or mode not in _TEMPLATE_MODES:
        encoder = mode
    return Chat(
        target,
        options.chat_template,
        options.chat_template_kwargs,
        encoder,
        processor_arguments=options.mm_processor_kwargs,
        is_served=engine.media == "served",
    )


def sampling_of(options: SamplingOptions, chat: Chat) -> Sampling:
    return Sampling(chat.stop_ids, options.temperature, options.top_p, options.top_k)


def require_real_answers(counts: Mapping[str, int], is_final: bool) -> None:
    """Fail if most answers are empty. `counts` are those of `Rounds`, and may grow unless final."""
    empty, answers = counts.get("answers_empty", 0), counts.get("answers", 0)
    # A sound target may have nothing to say to a few prompts, and an element may have only those.
    is_telling = answers >= _TELLING_ANSWERS or (is_final and empty == answers)
    if is_telling and empty > answers / 2:
        raise StepError(
            "empty-answers",
            f"{empty} of {answers} answers are empty: the target stops at once. Check its chat "
            "template, its stop tokens and its weights.",
        )


@dataclass(frozen=True)
class Turn:
    """One request to the engine, with the conversation that its answer will extend."""

    prompt: Prompt
    conversation: Conversation
    history: list[Message]
    request: Request
    number: int
    is_question: bool = False
    """The target writes the user's turn."""
    is_last: bool = False
    """It asks for the last answer of its row."""


def _check_stored(
    turn: Turn, seen: list[int], answer: list[int], supervised_before: list[int]
) -> None:
    """Fail unless the conversation now holds exactly what the target saw and generated."""
    conversation = turn.conversation
    if conversation.samples[-1].input_ids != seen + answer:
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
        settings: RequestSettings | None = None,
    ) -> None:
        self._chat, self._rejects = chat, rejects
        self._settings = settings or RequestSettings(SamplingOptions(), Sampling(chat.stop_ids))
        self._max_tokens, self._max_length, self._seed = max_tokens, max_length, seed
        self.conversations = [
            Conversation(prompt.id, prompt.key, source=prompt.source) for prompt in prompts
        ]
        self._due = [(p, each, 0) for p, each in zip(prompts, self.conversations, strict=True)]
        self._ready: list[Turn] = []
        self._asked = 0
        self._empty_questions: Counter[int] = Counter()
        self.planned = sum(len(list(answer_slots(p.messages))) + p.unwritten for p in prompts)
        self.counts: Counter[str] = Counter(
            answers=0, answers_cut_short=0, turns_dropped=self._all_turns(prompts)
        )

    @staticmethod
    def _all_turns(prompts: Sequence[Prompt]) -> int:
        pairs = ((p.messages[at - 1], m) for p in prompts for at, m in enumerate(p.messages) if at)
        written = sum(m["role"] == "assistant" != before["role"] for before, m in pairs)
        return written + sum(prompt.unwritten for prompt in prompts)

    def _question(self, prompt: Prompt, conversation: Conversation, number: int) -> Turn:
        """A chat model that is shown the start of a user's turn goes on as a user would."""
        ids, stop_ids = self._chat.question_opening(conversation.messages)
        max_tokens = min(_QUESTION_TOKENS, (self._max_length - len(ids)) // 2)
        tries = self._empty_questions[prompt.id]
        if not ids or max_tokens < 1 or tries == _QUESTION_TRIES:
            raise BrokenRowError("the target writes no prompt, or has no room for one")
        seed = hash((self._seed, prompt.id, number, tries))
        request = Request(ids, max_tokens, seed, Sampling(stop_ids, temperature=1))
        return Turn(prompt, conversation, conversation.messages, request, number, is_question=True)

    def _record_question(self, turn: Turn, tokens: list[int]) -> None:
        prompt = turn.prompt
        text = self._chat.text(tokens).strip()
        if text:
            added = [{"role": "user", "content": text}, {"role": "assistant", "content": ""}]
            messages = [*prompt.messages, *added]
            prompt = replace(prompt, messages=messages, unwritten=prompt.unwritten - 1)
        else:
            self._empty_questions[prompt.id] += 1
        self._due.append((prompt, turn.conversation, turn.number))

    def _turn(self, prompt: Prompt, conversation: Conversation, number: int) -> Turn | None:
        """Render the request for the answer `number`. None if the conversation is complete."""
        if prompt.problem:
            raise BrokenRowError(prompt.problem)
        slots = list(answer_slots(prompt.messages))
        if number == len(slots) and prompt.unwritten:
            return self._question(prompt, conversation, number)
        if not slots:
            raise BrokenRowError("it has no place for an answer")
        if number >= len(slots):
            return None
        start = 0
        if number > 0:
            start = slots[number - 1] + 1
            # A second message of the old answer has no place after the new one.
            while prompt.messages[start]["role"] == "assistant":
                start += 1
        history = conversation.messages + prompt.messages[start : slots[number]]
        ids = self._chat.prompt_ids(history)
        if len(ids) >= self._max_length:
            raise BrokenRowError(f"{len(ids)} tokens leave no room within {self._max_length}")
        wanted = self._settings.max_tokens(prompt, self._max_tokens)
        # A request was logged for its last answer. The earlier ones had requests of their own.
        is_last, constraints = number == len(slots) - 1, None
        if is_last and self._settings.constraints(prompt):
            chat_request = self._chat.request(history, open_turn=True)
            constraints = Constraints(self._settings.constraints(prompt), chat_request)
        request = Request(
            ids,
            max_tokens=min(wanted, self._max_length - len(ids)),
            seed=hash((self._seed, prompt.id, number)),
            sampling=self._settings.sampling(prompt),
            media=self._chat.media(history),
            constraints=constraints,
        )
        return Turn(prompt, conversation, history, request, number, is_last=is_last)

    def _count_cut(self, turn: Turn, answer: Answer) -> None:
        """An answer that ends at its request's own limit is as it was served, and loses nothing."""
        own_limit = self._settings.used(turn.prompt).get("max_tokens")
        if own_limit and len(answer.tokens) >= own_limit:
            return
        self.counts.update(supervised_tokens_cut_short=len(answer.tokens))
        if own_limit:
            self.counts.update(max_tokens_not_honoured=1)

    def _count_not_honoured(self, turn: Turn, answer: Answer) -> None:
        missed = set()
        if turn.request.constraints:
            missed = turn.request.constraints.settings.keys() - answer.honoured
        # A server does not keep the target from calling. It only leaves the call unparsed.
        forbids_calls = turn.is_last and self._settings.tool_choice(turn.prompt) == "none"
        if forbids_calls and self._chat.calls(answer.tokens)[1]:
            missed.add("tool_choice")
        self.counts.update(f"{name}_not_honoured" for name in sorted(missed))

    def _reject(self, prompt: Prompt, conversation: Conversation, problem: str) -> None:
        if not conversation.samples:
            self._rejects.add(prompt.place, problem)

    def _render_due(self) -> None:
        for prompt, conversation, number in self._due:
            try:
                turn = self._turn(prompt, conversation, number)
                if turn:
                    self._ready.append(turn)
            except BrokenRowError as error:
                self._reject(prompt, conversation, str(error))
            except TemplateLossError as error:
                raise error.at(prompt.place) from None
        self._due = []

    def next_turns(self) -> list[Turn]:
        self._render_due()
        turns, self._ready = self._ready, []
        self._asked += len(turns)
        return turns

    @property
    def are_over(self) -> bool:
        self._render_due()
        return not (self._ready or self._asked)

    def record(self, turn: Turn, answer: Answer) -> None:
        self._asked -= 1
        if answer.refusal:
            self._reject(turn.prompt, turn.conversation, answer.refusal)
            return
        if turn.is_question:
            self._record_question(turn, answer.tokens)
            return
        turn.conversation.key = turn.prompt.key
        reply, goes_on = reply_of(
            self._chat, turn.prompt.messages, turn.number, answer.tokens, self.counts
        )
        turn.conversation.messages = [*turn.history, reply]
        before = turn.conversation.supervised_ids()
        seen = answer.prompt or turn.request.prompt
        turn.conversation.add_turn(seen, answer.tokens, len(turn.history))
        _check_stored(turn, seen, answer.tokens, before)
        cut = answer.tokens[-1] not in self._chat.stop_ids
        self.counts.update(answers=1, answers_cut_short=int(cut), turns_dropped=-1)
        if self._chat.is_empty(answer.tokens):
            self.counts.update(answers_empty=1)
        if answer.retokenised:
            self.counts.update(answers_retokenised=1)
        if cut:
            self._count_cut(turn, answer)
        self._count_not_honoured(turn, answer)
        if goes_on:
            self._due.append((turn.prompt, turn.conversation, turn.number + 1))


class Backlog:
    """The turns that wait for the engine, across batches of conversations.

    A batch is opened only when the open ones have no turn left, so they finish in order.
    """

    def __init__(self, batches: Iterable[tuple[int, Rounds]]) -> None:
        self._batches = iter(batches)
        self.open: dict[int, Rounds] = {}
        self._waiting: deque[tuple[Rounds, Turn]] = deque()

    def take(self, count: int | None) -> list[tuple[tuple[Rounds, Turn], Request]]:
        """Up to `count` requests, later turns first. None takes all that are waiting."""
        for rounds in reversed(self.open.values()):
            self._waiting.extendleft((rounds, turn) for turn in reversed(rounds.next_turns()))
        least = count
        if least is None:
            least = 1
        while len(self._waiting) < least:
            batch = next(self._batches, None)
            if batch is None:
                break
            number, rounds = batch
            self.open[number] = rounds
            self._waiting.extend((rounds, turn) for turn in rounds.next_turns())
        taken = [self._waiting.popleft() for _ in range(len(self._waiting))[:count]]
        return [(ticket, ticket[1].request) for ticket in taken]

    def finished(self) -> Iterator[tuple[int, Rounds]]:
        for number in [number for number, rounds in self.open.items() if rounds.are_over]:
            yield number, self.open.pop(number)
