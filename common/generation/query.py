"""The query: prompts in, the target's own conversations out."""

import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from ..engines.protocol import Decoder
from ..engines.table import ENGINES, EXISTING_SERVER
from ..errors import StepError, StopRequestedError
from ..formats.conversations import count_tokens, enforce_share, write_conversations
from ..formats.manifest import Manifest
from ..formats.parts import PartFolder, all_parts, default_part_size
from ..options.declaration import Content
from ..prompts.prompt_set import PromptSet, Rejects, Survey
from ..runtime.context import JobContext
from ..runtime.engine import launch_of
from ..runtime.share import Share
from ..targets.chat import Chat, vocabulary_digest
from ..targets.target import Target
from .inputs import prompts_of, require_media
from .options import QueryOptions
from .turns import Backlog, Rounds, chat_of, require_real_answers, sampling_of

_JUDGED_ANSWERS = 200


def _manifest(options: QueryOptions, survey: Survey, target: Target, chat: Chat) -> Manifest:
    size = options.part_size or default_part_size(survey.rows)
    if options.num_shards:
        size = math.ceil(survey.rows / options.num_shards)
    parts = all_parts(survey.rows, size)[options.shard_id_begin :: options.shard_id_step]
    parts = [part for part in parts if options.shard_id in (None, part)]
    if not parts:
        raise StepError("bad-argument", f"the --shard-id options leave none of {survey.rows} rows")
    settings = options.marked(Content) | {
        "model": options.model,
        "vocabulary": vocabulary_digest(target),
        "chat_template": chat.template_digest,
        "prompts": survey.digest,
    }
    facts: dict[str, object] = {
        "rows": survey.rows,
        "part_size": size,
        "broken_rows": survey.broken,
    }
    facts |= {"source": options.data, "media": survey.media}
    return Manifest("conversations", settings, parts, facts, target.fingerprints)


def _check_truncation(options: QueryOptions, share: Share) -> None:
    cut, tokens = share.counts["supervised_tokens_cut_short"], share.counts["supervised_tokens"]
    limit = f"--max-tokens from {options.max_tokens}, and --max-total-length with it"
    enforce_share(cut, tokens - cut, options.max_truncated_share, limit, "--max-truncated-share")


class Query:
    """One element's work, on an engine that is ready."""

    def __init__(
        self, options: QueryOptions, job: JobContext, share: Share, chat: Chat, prompts: PromptSet
    ) -> None:
        self._options, self._job, self._share = options, job, share
        self._chat, self._prompts = chat, prompts
        self._rejects = Rejects()
        self._unpublished_tokens = 0

    def _batches(self, max_length: int) -> Iterator[tuple[int, Rounds]]:
        """Yield each part that is left. Once told to stop, it opens no further one."""
        options, size = self._options, self._share.manifest.facts["part_size"]
        for part, batch in self._prompts.parts(self._share.left, size):
            limits = {"max_tokens": options.max_tokens, "max_length": max_length}
            yield part, Rounds(batch, self._chat, self._rejects, **limits, seed=options.seed)
            if self._job.told_to_stop:
                return

    def _publish(self, part: int, rounds: Rounds) -> None:
        answered = [conversation for conversation in rounds.conversations if conversation.samples]
        skipped = len(rounds.conversations) - len(answered)
        if self._share.counts["prompts_skipped"] + skipped > self._share.manifest.facts["rows"] / 2:
            raise StepError(
                "bad-data",
                "most prompts are longer than --max-total-length, or the chat template refuses "
                f"them. The first is {self._rejects.first}",
            )
        # Before the part is published, or the chain might go on with it.
        is_last = self._share.left == [part] and self._job.elements == 1
        require_real_answers(self._share.counts + rounds.counts, is_final=is_last)
        counts = {"conversations": len(answered), "prompts_skipped": skipped, **rounds.counts}
        counts |= count_tokens(sample for each in answered for sample in each.samples)
        self._unpublished_tokens -= counts.get("supervised_tokens", 0)
        with self._share.publishing(part, {"counts": counts}, may_stop=False) as path:
            write_conversations(path, answered)
        if self._share.counts["answers"] >= _JUDGED_ANSWERS or not self._share.left:
            _check_truncation(self._options, self._share)

    def run(self, engine: Decoder) -> None:
        options, backlog = self._options, Backlog(self._batches(engine.max_length))

        def on_tokens(count: int) -> None:
            self._unpublished_tokens += count
            most = options.max_tokens * sum(rounds.planned for rounds in backlog.open.values())
            self._share.advance(backlog.open, min(self._unpublished_tokens / max(most, 1), 0.99))

        sampling = sampling_of(options, self._chat)
        concurrency = options.batch_size or engine.capacity
        for (rounds, turn), answer in engine.stream(backlog.take, sampling, concurrency, on_tokens):
            rounds.record(turn, answer)
            if turn.is_question:
                self._unpublished_tokens -= len(answer.tokens)
            for finished in backlog.finished():
                self._publish(*finished)
        for finished in backlog.finished():
            self._publish(*finished)
        if self._share.left:
            raise StopRequestedError


def _sampled(prompts: PromptSet, rows: int, wanted: int) -> PromptSet:
    """A trial's `wanted` prompts: rows of the source and written ones, in their proportion."""
    wanted = min(wanted, rows)
    own = math.ceil((rows - prompts.blanks) * wanted / rows)
    return replace(prompts, limit=own, blanks=wanted - own)


def run(options: QueryOptions, job: JobContext, engine_name: str | None) -> None:
    target = Target(options.model, options.trust_remote_code)
    prompts = prompts_of(options, target, options.data, options.num_samples)
    prompts = replace(prompts, blanks=options.write_prompts, blank_turns=options.written_turns)
    survey = prompts.survey(options.max_broken_share)
    available = survey.rows
    if options.trial_samples:
        prompts = _sampled(prompts, available, options.trial_samples)
        survey = prompts.survey(max_broken_share=1)
    entry = EXISTING_SERVER
    if engine_name:
        entry = ENGINES[engine_name]
    chat = chat_of(options, target, entry)
    require_media(entry, target, survey.media)
    manifest = _manifest(options, survey, target, chat)
    manifest.settings.update(entry.settings(options.engine_flags))
    manifest.facts["rows_available"] = available
    folder = PartFolder.create(Path(options.save), manifest, QueryOptions, entry.options)
    share = Share(folder, job, "prompts")
    if not share.left:
        _check_truncation(options, share)
        return
    launch = launch_of(options, job, target, options.max_total_length, survey.media)
    with entry.load().decoding(replace(launch, url=options.server_url)) as engine:
        engine.prepare(None)
        if engine.max_length < launch.length:
            print(f"warning: the server ends every conversation at {engine.max_length} tokens")
        chat.encoder = engine.encode_chat
        job.progress.begin("working")
        Query(options, job, share, chat, prompts).run(engine)
    print(share.summary())
    if share.counts["conversations_whose_tools_the_template_ignores"]:
        print("warning: the chat template ignores `tools`, so the target never saw them")
    if share.counts["answers_retokenised"]:
        print("warning: the server gave text and no token ids, so its answers were tokenised here")
