"""The query: prompts in, the target's own conversations out."""

import math
from dataclasses import replace
from functools import partial
from pathlib import Path

from ...data.conversations import count_tokens, write_conversations
from ...data.manifest import Manifest
from ...data.parts import PartFolder, all_parts, default_part_size
from ...data.prompts import PromptSet, Rejects, Survey
from ...engines.table import ENGINES
from ...errors import StepError
from ...options.declaration import Content
from ...targets.chat import Chat, vocabulary_digest
from ...targets.target import Target
from ..job import Job
from ..share import Share
from ..turns import Rounds, sampling_of, token_meter
from .options import QueryOptions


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
    facts = {"rows": survey.rows, "part_size": size, "broken_rows": survey.broken}
    return Manifest("conversations", settings, parts, facts | {"source": options.data})


def run(options: QueryOptions, job: Job, engine_name: str) -> None:
    prompts = PromptSet(options.data, options.data_split, options.num_samples)
    survey = prompts.survey(options.max_broken_share)
    available = survey.rows
    if options.trial_samples:
        prompts = replace(prompts, limit=min(options.trial_samples, available))
        survey = prompts.survey(max_broken_share=1)
    target = Target(options.model, options.trust_remote_code)
    chat = Chat(target, options.chat_template, options.chat_template_kwargs)
    manifest = _manifest(options, survey, target, chat)
    manifest.settings.update(ENGINES[engine_name].settings(options.engine_flags))
    manifest.facts["rows_available"] = available
    folder = PartFolder.create(Path(options.save), manifest)
    share = Share(folder, job, "prompts")
    if not share.left:
        return
    engine = ENGINES[engine_name].start(target, options.engine_flags)
    sampling, rejects = sampling_of(options, chat), Rejects()
    length = min(options.max_total_length, target.shape.max_positions or options.max_total_length)
    job.progress.begin("working")
    for part, batch in prompts.parts(share.left, folder.manifest.facts["part_size"]):
        rounds = Rounds(
            batch,
            chat,
            rejects,
            max_tokens=options.max_tokens,
            max_length=length,
            seed=options.seed,
        )
        meter = token_meter(rounds.planned * options.max_tokens, partial(share.advance, part))
        while turns := rounds.next_turns():
            requests = [turn.request for turn in turns]
            answers = engine.generate(requests, sampling, options.batch_size, on_tokens=meter)
            for turn, answer in zip(turns, answers, strict=True):
                rounds.record(turn, answer.tokens)
        answered = [conversation for conversation in rounds.conversations if conversation.samples]
        skipped = len(batch) - len(answered)
        if share.counts["prompts_skipped"] + skipped > survey.rows / 2:
            raise StepError(
                "bad-data",
                "most prompts are longer than --max-total-length, or the chat template refuses "
                f"them. The first is {rejects.first}",
            )
        counts = {"conversations": len(answered), "prompts_skipped": skipped, **rounds.counts}
        counts |= count_tokens(sample for each in answered for sample in each.samples)
        with share.publishing(part, {"counts": counts}) as path:
            write_conversations(path, answered)
    print(share.summary())
