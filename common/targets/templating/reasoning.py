"""How a target marks its reasoning, and how to tell that from the rest of an answer."""

import re
from dataclasses import dataclass, replace

from . import probes
from .probes import after

_TAG = re.compile(r"<[^<>]+>|\[[^\[\]]+\]|◁[^◁▷]+▷")
_HARMONY_MESSAGE = re.compile(
    r"(?P<header>.*?)<\|message\|>(?P<body>.*?)(?:<\|(?:end|return|call)\|>|\Z)", re.S
)
_RECIPIENT = re.compile(r"to=[\w.-]+")


@dataclass(frozen=True)
class SplitAnswer:
    reasoning: str
    rest: str
    """The content, and any tool calls."""
    is_closed: bool = True
    """False if the answer ends within its reasoning."""


@dataclass(frozen=True)
class Notation:
    """An answer is `opening`, its reasoning, `closing`, and its content."""

    opening: str
    closing: str
    is_from_template: bool = False
    """The template writes this white space itself, so it belongs to neither part."""

    @property
    def start(self) -> str:
        return self.opening.strip()

    @property
    def end(self) -> str:
        """The first tag of `closing`. Any others begin the content, and a call has none of them."""
        tag = _TAG.search(self.closing)
        if tag:
            return self.closing[: tag.end()].strip()
        return self.closing.strip()

    @property
    def content_opening(self) -> str:
        return after(self.end, self.closing)

    def is_opened_by(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.start)

    def is_closed_by(self, prompt: str) -> bool:
        """As the prompt of a target that is told not to reason."""
        return prompt.rstrip().endswith(self.closing.strip())

    def split(self, text: str, is_open: bool = False) -> SplitAnswer | None:
        """None if the answer has no reasoning. `is_open` says that the prompt has begun it."""
        has_start = text.lstrip().startswith(self.start)
        if self.start == HARMONY.start:
            return _split_harmony(text)
        if has_start:
            text = after(self.start, text)
        reasoning, end, rest = text.partition(self.end)
        # A log lacks the start where the prompt had it. An end that only reasoning has shows that.
        lacks_start = end and self.start not in reasoning and not self.content_opening.strip()
        if not (has_start or is_open or lacks_start):
            return None
        if self.is_from_template:
            reasoning = reasoning.lstrip(after(self.start, self.opening))
            reasoning = reasoning.rstrip(self.closing.partition(self.end)[0])
            if not self.content_opening.strip():
                rest = rest.lstrip(self.content_opening)
        if self.content_opening.strip():
            rest = without_opening(rest, self.content_opening)
        return SplitAnswer(reasoning, rest, bool(end))


HARMONY = Notation(
    "<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"
)
# For templates that only ever remove reasoning, and for rows that another model wrote.
KNOWN = (
    HARMONY,
    Notation("<think>\n", "\n</think>\n\n"),
    Notation("<|channel>thought\n", "\n<channel|>"),
    Notation("[THINK]", "[/THINK]"),
    Notation("◁think▷", "◁/think▷"),
    Notation("<seed:think>", "</seed:think>"),
    Notation("<|START_THINKING|>", "<|END_THINKING|>"),
    Notation("<|inner_prefix|>", "<|inner_suffix|>"),
)


def without_opening(text: str, opening: str) -> str:
    """Also where the text was cut short within `opening`."""
    if opening.startswith(text):
        return ""
    return text.removeprefix(opening)


def _split_harmony(text: str) -> SplitAnswer | None:
    """gpt-oss writes several messages, each with a channel, and a call with a recipient too."""
    text = text.removeprefix("<|start|>assistant")
    if not text.lstrip().startswith(("<|channel|>", "to=functions.")):
        return None
    thoughts, said, calls = [], [], []
    at = 0
    while True:
        message = _HARMONY_MESSAGE.match(text, at)
        if not message:
            break
        at, recipient = message.end(), _RECIPIENT.search(message["header"])
        if recipient and recipient[0].startswith("to=functions."):
            calls.append(f"{recipient[0]}<|message|>{message['body']}")
        elif recipient or "<|channel|>analysis" in message["header"]:
            thoughts.append(message["body"])
        else:
            said.append(message["body"])
    return SplitAnswer("\n".join(thoughts), "\n".join(said) + "".join(calls), bool(said or calls))


def split_any(text: str) -> SplitAnswer | None:
    """Split an answer that begins with reasoning in any known notation."""
    for notation in KNOWN:
        if notation is HARMONY or text.lstrip().startswith(notation.start):
            found = replace(notation, is_from_template=True).split(text)
            if found:
                return found
    return None


def _opening(prompt: str, before: str, closing: str) -> str:
    """What marks the start of reasoning, given the text `before` it in a rendered answer."""
    if before.startswith(prompt) and before[len(prompt) :].strip():
        return before[len(prompt) :]
    beyond = prompt.removeprefix(before)
    if prompt.startswith(before) and beyond.strip() and closing.strip() not in beyond:
        return beyond
    # The prompt has it too. It is the last tag, or the last two if the content has the same.
    for tag in reversed(list(_TAG.finditer(before))):
        if not closing.endswith(before[tag.start() :]):
            return before[tag.start() :]
    return ""


def notation_in(prompt: str, answered: str) -> Notation | None:
    """The notation in a probe whose answer has reasoning. Both texts begin after its question."""
    before, _, rest = answered.partition(probes.REASONING)
    closing, found, _ = rest.partition(probes.CONTENT)
    opening = _opening(prompt, before, closing)
    if found and opening.strip() and closing.strip():
        return Notation(opening, closing, is_from_template=True)
    return None


def notation_named_in(source: str) -> Notation | None:
    """The known notation whose tags a template's source holds."""
    for notation in KNOWN:
        if notation.start in source or (notation is not HARMONY and notation.end in source):
            return notation
    return None
