"""What a dump reads: a query's parts, or conversations that it tokenises itself, once."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

from ..engines.table import EngineEntry
from ..errors import BrokenRowError, StepError
from ..formats.conversations import Conversation, read_conversations
from ..formats.manifest import has_manifest
from ..formats.parts import PartFolder, all_parts, default_part_size, finished_share
from ..generation.inputs import prompts_of
from ..generation.turns import answer_slots, chat_of, require_real_answers
from ..prompts.content import Message
from ..prompts.prompt_set import Prompt, Rejects
from ..targets.chat import Chat, vocabulary_digest
from ..targets.target import Target
from .options import DumpOptions

Parts = Iterator[tuple[int, list[Conversation]]]


@dataclass(frozen=True)
class ConversationSource:
    settings: dict[str, Any]
    rows: int
    part_size: int
    planned: list[int]
    available: list[int]
    read: Callable[[Iterable[int]], Parts]
    chat: Callable[[], Chat]
    """What renders them, and finds the media of those that are token ids already."""
    media: list[str]
    renders: bool = False
    counts: Callable[[Iterable[int]], Mapping[str, int]] | None = None
    """The samples and tokens of some parts, where that is known without reading them."""


def open_conversations(
    options: DumpOptions, target: Target, engine: EngineEntry
) -> ConversationSource:
    root = Path(options.input_data)
    if has_manifest(root):
        return _from_query(PartFolder.open(root, "conversations"), options, target, engine)
    if root.is_absolute() and not root.exists():
        raise StepError("missing-input", f"{root} does not exist: no conversations were written")
    return _from_elsewhere(options, target, chat_of(options, target, engine))


def _from_query(
    folder: PartFolder, options: DumpOptions, target: Target, engine: EngineEntry
) -> ConversationSource:
    manifest, published = folder.manifest, folder.published()
    share = finished_share(manifest, published)
    if share < options.min_share:
        raise StepError(
            "too-few-conversations",
            f"{folder.root} holds {share:.0%} of its conversations, and --min-share asks for "
            f"{options.min_share:.0%}. The query's log says why it did not finish.",
        )
    counts = folder.counts(published)
    if counts["prompts_skipped"] > counts["conversations"]:
        raise StepError(
            "bad-data",
            f"the query skipped {counts['prompts_skipped']} prompts and answered only "
            f"{counts['conversations']}. Its log says why; --max-total-length may be too low.",
        )
    require_real_answers(counts, is_final=True)
    if manifest.settings["vocabulary"] != vocabulary_digest(target):
        raise StepError(
            "wrong-input",
            f"{folder.root} holds token ids of {manifest.settings['model']}, "
            f"and {target.name} has another vocabulary",
        )
    size = manifest.facts["part_size"]
    rows = min(
        manifest.facts["rows"], options.debug_max_num_conversations or manifest.facts["rows"]
    )
    planned = [part for part in manifest.parts if part * size < rows]

    def read(parts: Iterable[int]) -> Parts:
        for part in parts:
            yield part, [each for each in read_conversations(folder.path(part)) if each.id < rows]

    available = sorted(set(planned) & set(published))
    names = ("chat_template_kwargs", "mm_processor_kwargs")
    as_queried = {name: getattr(options, name) or manifest.settings.get(name) for name in names}
    chat = cache(partial(chat_of, options.model_copy(update=as_queried), target, engine))
    settings, media = {"conversations": manifest.digest}, manifest.facts.get("media", [])
    return ConversationSource(
        settings, rows, size, planned, available, read, chat, media, counts=folder.counts
    )


def _written_answers(messages: list[Message]) -> list[int]:
    slots = answer_slots(messages)
    return [at for at in slots if messages[at]["content"].strip() or "tool_calls" in messages[at]]


def _require_answer(messages: list[Message]) -> None:
    if not _written_answers(messages):
        raise BrokenRowError("it has no assistant turn; prompts must go through the query first")


def _tokenise(prompt: Prompt, chat: Chat) -> Conversation:
    if prompt.problem:
        raise BrokenRowError(prompt.problem)
    conversation = Conversation(prompt.id, prompt.key, prompt.messages)
    for at in _written_answers(prompt.messages):
        conversation.add_turn(*chat.split_last_answer(prompt.messages[: at + 1]), at)
    return conversation


def _from_elsewhere(options: DumpOptions, target: Target, chat: Chat) -> ConversationSource:
    limit = options.debug_max_num_conversations
    prompts = prompts_of(options, target, options.input_data, limit, _require_answer)
    survey = prompts.survey(options.max_broken_share)
    size = default_part_size(survey.rows)

    def read(parts: Iterable[int]) -> Parts:
        rejects = Rejects()
        for part, batch in prompts.parts(parts, size):
            conversations = []
            for prompt in batch:
                try:
                    conversations.append(_tokenise(prompt, chat))
                except BrokenRowError as error:
                    rejects.add(prompt.place, str(error))
            if rejects.count:
                rejects.enforce(survey.rows - rejects.count, options.max_broken_share)
            yield part, conversations

    settings = {"conversations": survey.digest, "chat_template": chat.template_digest}
    planned = all_parts(survey.rows, size)
    return ConversationSource(
        settings, survey.rows, size, planned, planned, read, lambda: chat, survey.media, True
    )
