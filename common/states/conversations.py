"""What a dump reads: a query's parts, or conversations that it tokenises itself, once."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path

from ..engines.table import EngineEntry
from ..errors import BrokenRowError, StepError
from ..formats.conversations import Conversation, read_conversations
from ..formats.manifest import Manifest, has_manifest, has_parts_of_ours
from ..formats.parts import PartFolder, all_parts, default_part_size, finished_share, rows_in
from ..generation.inputs import prompts_of, source_prompts
from ..generation.recorded import require_answer, tokenise
from ..generation.turns import chat_of, require_real_answers
from ..prompts.mix import is_mix
from ..prompts.prompt_set import PromptSet, Rejects
from ..targets.chat import Chat, vocabulary_digest
from ..targets.target import Target
from .options import DumpOptions

Parts = Iterator[tuple[int, list[Conversation]]]


@dataclass(frozen=True)
class ConversationSource:
    layout: Manifest
    """The rows, parts and additions of a dump of them, and the settings that name them."""
    available: list[int]
    read: Callable[[Iterable[int]], Parts]
    chat: Callable[[], Chat]
    """What renders them, and finds the media of those that are token ids already."""
    media: list[str]
    renders: bool = False
    counts: Callable[[int], Mapping[str, int]] | None = None
    """A part's conversations, samples and tokens, where that is known without reading it."""
    skipped: Counter[int] = field(default_factory=Counter)
    """By part that has been read: the rows that could not be tokenised."""

    def conversations_in(self, parts: Iterable[int]) -> int:
        """Fewer than their rows, where the query has skipped prompts."""
        if self.counts is None:
            return rows_in(self.layout, parts)
        return sum(self.counts(part)["conversations"] for part in parts)


def is_queried(input_data: str) -> bool:
    """Whether it names a query's folder, and no conversations that were written elsewhere."""
    folder = Path(input_data)
    return not is_mix(input_data) and (has_manifest(folder) or has_parts_of_ours(folder))


def written_elsewhere(options: DumpOptions, target: Target) -> PromptSet:
    limit = options.debug_max_num_conversations
    return source_prompts(options, target, options.input_data, limit, require_answer)


def _first_rows(queried: Manifest, limit: int | None) -> Manifest:
    """The layout of a dump that takes the first `limit` rows of a query, or all."""
    limit = limit or queried.rows
    facts = {"rows": min(queried.facts["rows"], limit), "part_size": queried.facts["part_size"]}
    parts = [part for part in queried.parts if queried.rows_of(part).start < limit]
    additions, rows = [], facts["rows"]
    for addition in queried.additions:
        if rows < min(addition.rows, limit):
            rows = min(addition.rows, limit)
            additions.append(replace(addition, rows=rows))
    settings = {"conversations": queried.digest}
    return Manifest("hidden-states", settings, parts, facts, additions=additions)


def open_conversations(
    options: DumpOptions, target: Target, engine: EngineEntry
) -> ConversationSource:
    root = Path(options.input_data)
    if is_queried(options.input_data):
        return _from_query(PartFolder.open(root, "conversations"), options, target, engine)
    if root.is_absolute() and not root.exists():
        raise StepError("missing-input", f"{root} does not exist: no conversations were written")
    return _from_elsewhere(options, target, chat_of(options, target, engine))


def _from_query(
    folder: PartFolder, options: DumpOptions, target: Target, engine: EngineEntry
) -> ConversationSource:
    manifest, published = folder.manifest, folder.readable()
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
    layout = _first_rows(manifest, options.debug_max_num_conversations)
    rows = layout.rows

    def read(parts: Iterable[int]) -> Parts:
        for part in parts:
            stored = read_conversations(folder.checked_path(part))
            yield part, [each for each in stored if each.id < rows]

    @cache
    def counts_of(part: int) -> Counter[str]:
        stored = folder.counts([part])
        stored["conversations"] = min(stored["conversations"], len(layout.rows_of(part)))
        return stored

    available = sorted(set(layout.planned_parts) & set(published))
    names = ("chat_template_kwargs", "mm_processor_kwargs")
    as_queried = {name: getattr(options, name) or manifest.settings.get(name) for name in names}
    chat = cache(partial(chat_of, options.model_copy(update=as_queried), target, engine))
    media = manifest.facts.get("media", [])
    return ConversationSource(layout, available, read, chat, media, counts=counts_of)


def _from_elsewhere(options: DumpOptions, target: Target, chat: Chat) -> ConversationSource:
    prompts = prompts_of(options, written_elsewhere(options, target))
    survey = prompts.survey(options.max_broken_share)
    size = default_part_size(survey.rows)
    settings = {"conversations": survey.digest, "chat_template": chat.template_digest}
    facts = {"rows": survey.rows, "part_size": size}
    layout = Manifest("hidden-states", settings, all_parts(survey.rows, size), facts)
    skipped: Counter[int] = Counter()

    def read(parts: Iterable[int]) -> Parts:
        rejects = Rejects()
        for part, batch in prompts.parts({part: layout.rows_of(part) for part in parts}):
            conversations = []
            for prompt in batch:
                try:
                    conversations.append(tokenise(prompt, chat, options.max_seq_len))
                except BrokenRowError as error:
                    rejects.add(prompt.place, str(error))
            if rejects.count:
                rejects.enforce(survey.rows - rejects.count, options.max_broken_share)
            skipped[part] = len(batch) - len(conversations)
            yield part, conversations

    return ConversationSource(
        layout, layout.parts, read, lambda: chat, survey.media, renders=True, skipped=skipped
    )
