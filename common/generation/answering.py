"""One element's part of the query: keep an engine full, and publish each part as it ends."""

from collections.abc import Iterator

from ..engines.protocol import Decoder
from ..errors import StepError, StopRequestedError
from ..formats.conversations import count_tokens, enforce_share, write_conversations
from ..prompts.prompt_set import PromptSet, Rejects
from ..runtime.context import JobContext
from ..runtime.share import Share
from ..targets.chat import Chat
from .logged import RequestSettings
from .options import QueryOptions
from .turns import Backlog, Rounds, require_real_answers, sampling_of

_JUDGED_ANSWERS = 200


def check_truncation(options: QueryOptions, share: Share) -> None:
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
        self._settings = RequestSettings(options, sampling_of(options, chat))
        self._unpublished_tokens = 0

    def _batches(self, max_length: int) -> Iterator[tuple[int, Rounds]]:
        """Yield each part that is left. Once told to stop, it opens no further one."""
        options, rows_of = self._options, self._share.manifest.rows_of
        for part, batch in self._prompts.parts({part: rows_of(part) for part in self._share.left}):
            rounds = Rounds(
                batch,
                self._chat,
                self._rejects,
                max_tokens=options.max_tokens,
                max_length=max_length,
                seed=options.seed,
                settings=self._settings,
            )
            yield part, rounds
            if self._job.told_to_stop:
                return

    def _publish(self, part: int, rounds: Rounds) -> None:
        answered = [conversation for conversation in rounds.conversations if conversation.samples]
        skipped = len(rounds.conversations) - len(answered)
        if self._share.counts["prompts_skipped"] + skipped > self._share.manifest.rows / 2:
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
            check_truncation(self._options, self._share)

    def run(self, engine: Decoder) -> None:
        options, backlog = self._options, Backlog(self._batches(engine.max_length))

        def on_tokens(count: int) -> None:
            self._unpublished_tokens += count
            most = options.max_tokens * sum(rounds.planned for rounds in backlog.open.values())
            self._share.advance(backlog.open, min(self._unpublished_tokens / max(most, 1), 0.99))

        sampling = self._settings.usual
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
