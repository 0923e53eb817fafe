"""What a sample of a task's prompts shows: rows that cannot be read, or that pass its limit."""

import math
from collections.abc import Iterator

from ..findings import Finding, Result, Unchecked
from ..plan.plan import Plan
from ..plan.tasks import LENGTH, PlannedTask
from .prompt_sample import PromptSample, prompts_option, sample_of

_ANSWER_TOKENS = 2048
_ROUND_TOKENS = 1024


def rows_can_be_read(task: PlannedTask, plan: Plan) -> Iterator[Result]:
    # A user's own script may still rewrite the files.
    if not all(other.step for other in plan.before(task)):
        return
    sample = sample_of(task, plan)
    for source in sample.unseen:
        yield Unchecked(f"the rows of {source}: it is too large to sample here, or needs pyarrow")
    for fault in sample.faults:
        yield Finding.warning(
            "bad-data",
            f"a sample of what {task.name} reads has no usable row. {fault}",
            task.source_of(prompts_option(task)),
            "correct the file, or name the prompt's column with `column`; see docs/data.md",
        )


def _makers(task: PlannedTask, plan: Plan) -> list[PlannedTask]:
    """The tasks through which the prompts reach `task`, from the nearest one back."""
    maker = plan.producer(task, "hidden-states", "conversations")
    if maker is None:
        return []
    return [maker, *_makers(maker, plan)]


def _quantile(sample: PromptSample, share: float) -> int:
    """The length of a prompt that this share of the sampled ones does not pass."""
    rows = sorted((lengths.prompt, weight) for weight, lengths in sample.weighted)
    left = share * sum(weight for _, weight in rows)
    for length, weight in rows:
        left -= weight
        if left <= 0:
            return length
    return rows[-1][0]


def prompts_fit_length(task: PlannedTask, plan: Plan) -> Iterator[Finding]:
    option, makers = task.option_with(LENGTH), _makers(task, plan)
    limit, reader = task.value(option), [task, *makers][-1]
    earlier = [maker.value(maker.option_with(LENGTH)) for maker in makers]
    # The first task to lose the prompts has the finding.
    if not limit or any(other and other <= limit for other in earlier):
        return
    sample = sample_of(reader, plan)
    share = sum(weight for weight, lengths in sample.weighted if lengths.prompt >= limit)
    if share <= 0.5:
        return
    if option in task.inherited:
        queries = (other for other in plan.before(task) if other.makes("conversations"))
        if any(q.value(prompts_option(q)) == task.value(prompts_option(task)) for q in queries):
            return
    answer = reader.value("max_tokens") or reader.value("output_length") or _ANSWER_TOKENS
    enough = math.ceil((_quantile(sample, 0.95) + answer) / _ROUND_TOKENS) * _ROUND_TOKENS
    yield Finding.warning(
        "prompts-too-long",
        f"{task.name} keeps {limit:,} tokens of a conversation, which leaves no room for an answer "
        f"after {share:.0%} of the prompts; a typical one has about {_quantile(sample, 0.5):,} "
        "tokens, by an estimate from a sample",
        task.source_of(option),
        f"raise it to {enough}; in our templates, max_seq_len sets it for every task",
    )
