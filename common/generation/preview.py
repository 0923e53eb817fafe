"""Render a sample of the prompts, so that a fault shows before any job holds a GPU."""

import itertools
import random
from collections import defaultdict
from collections.abc import Callable, Sequence

from ..errors import BrokenRowError, StepError
from ..formats.conversations import Tokens
from ..formats.prepared import LengthSummary, SourceSummary
from ..notices import warn
from ..prompts.content import media_in
from ..prompts.prompt_set import Prompt, Rejects
from ..targets.chat import Chat
from ..targets.templating.losses import TemplateLossError
from .recorded import tokenise
from .replies import answer_slots

_SAMPLED, _SHOWN = 256, 2
_END_TOKENS = 40
_LOSS_MARKS = "⟦{}⟧"


class Preview:
    """Is shown every prompt, and keeps a sample of each source.

    Prompts with media are left out, since their length depends on the processor.
    """

    def __init__(
        self,
        chat: Chat,
        decode: Callable[[list[int]], str],
        max_length: int,
        length_option: str,
        keeps_answers: bool,
    ) -> None:
        self._chat, self._decode, self._keeps_answers = chat, decode, keeps_answers
        self._max_length, self._length_option = max_length, length_option
        self._random = random.Random(0)
        self._seen: dict[str, int] = defaultdict(int)
        self._samples: dict[str, list[Prompt]] = defaultdict(list)
        self._with_tools: dict[str, Prompt] = {}

    def add(self, prompt: Prompt) -> None:
        """Reservoir sampling. The first row with tools is kept too, however rare those are."""
        self._seen[prompt.source] += 1
        sample = self._samples[prompt.source]
        if "tools" in prompt.messages[0] and not media_in(prompt.messages):
            self._with_tools.setdefault(prompt.source, prompt)
        if len(sample) < _SAMPLED:
            sample.append(prompt)
            return
        place = int(self._random.random() * self._seen[prompt.source])
        if place < _SAMPLED:
            sample[place] = prompt

    def _rendered(self, prompt: Prompt) -> Tokens:
        """The conversation's first sample. If the target is yet to answer, it ends before that."""
        if self._keeps_answers:
            samples = tokenise(prompt, self._chat, self._max_length).samples
            if samples:
                return samples[0]
        first = next(answer_slots(prompt.messages), None)
        if first is None:
            raise BrokenRowError("it has no place for an answer")
        try:
            ids = self._chat.prompt_ids(prompt.messages[:first])
        except TemplateLossError as error:
            raise error.at(prompt.place) from None
        return Tokens(ids, [0] * len(ids))

    def _marked(self, sample: Tokens) -> str:
        """The sample as text, with what carries loss in brackets, and long stretches shortened."""
        pieces = []
        pairs = zip(sample.input_ids, sample.loss_mask, strict=True)
        for has_loss, run in itertools.groupby(pairs, lambda pair: pair[1]):
            ids = [token for token, _ in run]
            text = self._decode(ids)
            if len(ids) > 3 * _END_TOKENS:
                start, end = self._decode(ids[:_END_TOKENS]), self._decode(ids[-_END_TOKENS:])
                text = f"{start} … {len(ids) - 2 * _END_TOKENS:,} tokens … {end}"
            if has_loss:
                text = _LOSS_MARKS.format(text)
            pieces.append(text)
        if not self._keeps_answers:
            pieces.append(_LOSS_MARKS.format("the target's answer, with its stop token"))
        return "".join(pieces)

    def _lengths(self, name: str, prompts: Sequence[Prompt], rejects: Rejects) -> list[int]:
        """The tokens before each prompt's first answer. It prints the first few samples."""
        lengths = []
        for prompt in prompts:
            try:
                sample = self._rendered(prompt)
            except BrokenRowError as error:
                rejects.add(prompt.place, str(error))
                continue
            lengths.append(next(iter(sample.answer_starts), len(sample.input_ids)))
            if len(lengths) <= _SHOWN:
                print(f"{name}, {prompt.place}, with ⟦loss⟧: {self._marked(sample)!r}")
        return sorted(lengths)

    def judge(self, sources: Sequence[SourceSummary]) -> None:
        """Give each source its lengths, and fail if most of the prompts would be skipped."""
        rejects, lost, first_cause = Rejects(), 0.0, ""
        for source in sources:
            # The prompts of a single source do not name it.
            key = next((name for name in (source.name, "") if name in self._samples), None)
            if key is None:
                continue
            prompts = [each for each in self._samples[key] if not media_in(each.messages)]
            with_tools = self._with_tools.get(key)
            if with_tools and with_tools not in prompts:
                prompts.append(with_tools)
            lengths = self._lengths(source.name, prompts, rejects)
            too_long = sum(length >= self._max_length for length in lengths)
            skipped = too_long + len(prompts) - len(lengths)
            lost += self._seen[key] * skipped / len(self._samples[key])
            if not lengths:
                continue
            source.lengths = LengthSummary(
                sampled=len(lengths),
                median=lengths[len(lengths) // 2],
                p95=lengths[len(lengths) * 95 // 100],
                longest=lengths[-1],
                too_long=too_long,
            )
            if too_long:
                cause = (
                    f"{too_long} of {len(lengths)} sampled prompts of {source.name} leave no room "
                    f"for an answer within {self._length_option} {self._max_length}; "
                    f"the longest has {lengths[-1]:,} tokens"
                )
                warn(cause)
                first_cause = first_cause or cause
        if lost > sum(self._seen.values()) / 2:
            raise StepError(
                "bad-data",
                f"most prompts are longer than {self._length_option}, or the chat template refuses "
                f"them: {first_cause or rejects.first}",
            )
