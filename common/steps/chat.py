"""The worker behind `launch.py chat`, which itself imports no torch.

Its argument is `ChatOptions` as JSON. Each line of its input is a user's turn, as a JSON string.
Each line of its output is a JSON object, whose `event` is `ready`, `text`, `answer` or `error`.
"""

import json
import random
import sys
import time

from ..drafts.folder import DraftFolder
from ..engines.hf import engine as hf
from ..engines.protocol import Request, Speculation
from ..engines.table import ENGINES
from ..errors import BrokenRowError
from ..formats.results import Tree
from ..generation.turns import chat_of, sampling_of
from ..options.step import EngineStepOptions, SamplingOptions
from ..prompts.content import Message
from ..runtime.context import JobContext
from ..runtime.engine import launch_of
from ..targets.target import Target
from .worker import Report, serve

_WARM_UP_TOKENS = 8


class ChatOptions(SamplingOptions, EngineStepOptions):
    draft: str | None
    algorithm: str
    draft_length: int
    tree: Tree = Tree()
    output_length: int = 256
    max_seq_len: int = 8192


class ChatSession:
    def __init__(self, options: ChatOptions, report: Report) -> None:
        target = Target(options.model, options.trust_remote_code, options.lora)
        self._options, self._report = options, report
        self._chat = chat_of(options, target, ENGINES["hf"])
        self._sampling = sampling_of(options, self._chat)
        self._engine = engine = hf.loaded(
            launch_of(options, JobContext(), target, options.max_seq_len)
        )
        speculation = None
        if options.draft:
            draft = DraftFolder.open(options.draft, options.algorithm)
            proposer = draft.proposer(target, engine.device, engine.dtype)
            speculation = Speculation(
                options.algorithm, options.draft_length, proposer, tree=options.tree
            )
        engine.prepare(speculation)
        greeting = self._chat.prompt_ids([{"role": "user", "content": "Hello"}])
        list(engine.answer_in_steps(Request(greeting, _WARM_UP_TOKENS), self._sampling))
        self._messages: list[Message] = []
        self._facts = {
            "engine": ENGINES["hf"].name,
            "hardware": engine.hardware,
            "dtype": engine.dtype,
        }
        report("ready", drafted=options.tree.in_words(options.draft_length), **self._facts)

    def _request(self, question: str) -> Request:
        """The oldest turns are dropped where they leave no room for a whole answer."""
        asked, most = {"role": "user", "content": question}, self._engine.max_length
        while True:
            ids = self._chat.prompt_ids([*self._messages, asked])
            if len(ids) + self._options.output_length <= most or not self._messages:
                break
            del self._messages[:2]
        if len(ids) >= most:
            raise BrokenRowError(f"its {len(ids)} tokens leave no room for an answer within {most}")
        self._messages.append(asked)
        max_tokens = min(self._options.output_length, most - len(ids))
        return Request(ids, max_tokens, seed=random.getrandbits(31))

    def answer(self, question: str) -> None:
        steps = self._engine.answer_in_steps(self._request(question), self._sampling)
        tokens: list[int] = []
        shown, passes, seconds = "", 0, 0.0
        began = time.perf_counter()
        for added in steps:
            seconds += time.perf_counter() - began
            passes += 1
            for place, token in enumerate(added, 1):
                tokens.append(token)
                text = self._chat.text(tokens)
                # A token may end in the middle of a character.
                if not text.endswith("\ufffd"):
                    self._report("text", text=text[len(shown) :], accepted=place < len(added))
                    shown = text
            began = time.perf_counter()
        text = self._chat.text(tokens)
        self._report("text", text=text[len(shown) :], accepted=False)
        self._messages.append(self._chat.reply(self._messages, tokens))
        self._report(
            "answer",
            text=text,
            tokens=len(tokens),
            accepted_tokens=len(tokens) - passes,
            # The prefill gives the first token, and is no step.
            acceptance_length=(len(tokens) - 1) / (passes - 1) if passes > 1 else 1.0,
            tokens_per_s=len(tokens) / seconds,
            **self._facts,
        )


def _converse(options: str, report: Report) -> None:
    conversation = ChatSession(ChatOptions.model_validate_json(options), report)
    for line in sys.stdin:
        try:
            conversation.answer(json.loads(line))
        except BrokenRowError as error:
            report("error", message=f"the prompt cannot be used: {error}", is_fatal=False)


if __name__ == "__main__":
    sys.exit(serve(_converse))
