"""The target's own answers to a few prompts, with the states that a draft is tried on."""

import itertools
import random
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from ..engines.hf import engine as hf
from ..engines.protocol import Request, Sampling
from ..errors import BrokenRowError, StepError
from ..formats.names import INPUT_IDS, LOSS_MASK
from ..generation.inputs import prompts_of, source_prompts
from ..generation.replies import answer_slots
from ..prompts.content import Message, media_in
from ..prompts.mix import in_words
from ..runtime.context import JobContext
from ..runtime.engine import launch_of
from ..samples.batch import Sample
from ..targets.chat import Chat
from ..targets.target import Target
from .options import DoctorOptions

_MOST_ROWS, _LEAST_PROMPTS = 10_000, 4
_AT_ONCE, _BATCH_TOKENS = 16, 4096
# What is kept of the two ends of a long prompt, to try it in a short context.
_KEPT_START, _KEPT_END = 64, 448


@dataclass(frozen=True)
class Text:
    """Token ids, and for each whether the target generated it."""

    ids: list[int]
    is_answer: list[bool]

    @property
    def prompt(self) -> list[int]:
        return self.ids[: self.is_answer.index(True)]

    def shortened(self) -> "Text":
        """Without the middle of a long prompt."""
        resumes = max(len(self.prompt) - _KEPT_END, _KEPT_START)
        ids, is_answer = self.ids, self.is_answer
        return Text(
            ids[:_KEPT_START] + ids[resumes:], is_answer[:_KEPT_START] + is_answer[resumes:]
        )


def far_in(texts: Sequence[Text], length: int) -> Text:
    """The texts in a row, behind enough repetitions of their prompts to end at `length`."""
    ids = [token for text in texts for token in text.ids]
    prompts = itertools.cycle(token for text in texts for token in text.prompt)
    filler = list(itertools.islice(prompts, max(length - len(ids), 0)))
    is_answer = [each for text in texts for each in text.is_answer]
    return Text(filler + ids, [False] * len(filler) + is_answer)


def questions_of(options: DoctorOptions, target: Target) -> list[list[Message]]:
    """A sample of the data's conversations, each up to its first answer. Media are left out."""
    prompts = prompts_of(options, source_prompts(options, target, options.data, _MOST_ROWS))
    asked = []
    for prompt in itertools.islice(prompts.read(), _MOST_ROWS):
        messages = prompt.messages[: next(answer_slots(prompt.messages), None)]
        if not media_in(messages):
            asked.append(messages)
    if len(asked) < _LEAST_PROMPTS:
        raise StepError(
            "bad-data",
            f"{in_words(options.data)} has {len(asked)} usable prompts without media, and the "
            f"trials need {_LEAST_PROMPTS}",
        )
    return random.Random(0).sample(asked, min(options.prompts, len(asked)))


class Answerer:
    """A target, loaded in transformers."""

    def __init__(self, options: DoctorOptions, target: Target) -> None:
        self.length = target.shape.max_positions or 2**20
        self._engine = hf.loaded(launch_of(options, JobContext(), target, self.length))
        self._max_tokens, self.device = options.max_tokens, torch.device(self._engine.device)

    def answer(self, chat: Chat, questions: Sequence[list[Message]]) -> list[Text]:
        """Greedily. Prompts that the template refuses, or that leave no room, are left out."""
        prompts, refusal = [], f"they are longer than its {self.length} positions"
        for messages in questions:
            try:
                prompts.append(chat.prompt_ids(messages))
            except BrokenRowError as error:
                refusal = str(error)
        most = self._max_tokens
        requests = [Request(ids, most) for ids in prompts if len(ids) + most <= self.length]
        answers = self._engine.generate(requests, Sampling(chat.stop_ids), _AT_ONCE)
        texts = [
            Text(
                asked.prompt + each.tokens, [False] * len(asked.prompt) + [True] * len(each.tokens)
            )
            for asked, each in zip(requests, answers, strict=True)
            # A shorter answer leaves no token to draft.
            if len(each.tokens) > 2
        ]
        if len(requests) < _LEAST_PROMPTS:
            raise StepError("bad-data", f"the target can take too few of the prompts: {refusal}")
        if len(texts) < _LEAST_PROMPTS:
            raise StepError("empty-answers", "the target stops at once. Check its chat template")
        return texts

    def samples(self, texts: Sequence[Text], layers: Sequence[int]) -> list[Sample]:
        """With the states that enter `layers`, and the final ones, on the host."""
        found = {}
        for number, states in self._engine.extract([t.ids for t in texts], layers, _BATCH_TOKENS):
            text = texts[number]
            tensors = {name: state.to("cpu", copy=True) for name, state in states.items()}
            tensors |= {INPUT_IDS: torch.tensor(text.ids), LOSS_MASK: torch.tensor(text.is_answer)}
            found[number] = Sample(tensors)
        return [found[number] for number in range(len(texts))]
