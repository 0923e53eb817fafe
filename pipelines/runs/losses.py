"""A task's counts that mean that something was skipped, cut or not honoured, as sentences."""

from collections import Counter

_NOT_HONOURED = "_not_honoured"
# By count: its sentence, and the counts that add up to the whole of which it is a part.
_LOSSES = {
    "prompts_skipped": (
        "{} prompts were skipped, as too long or as refused by the chat template",
        ("prompts_skipped", "conversations"),
    ),
    "answers_cut_short": (
        "{} answers were cut short by --max-tokens or --max-total-length",
        ("answers",),
    ),
    "answers_empty": ("{} answers are empty", ("answers",)),
    "answers_retokenised": (
        "{} answers came as text with no token ids, and were tokenised again",
        ("answers",),
    ),
    "turns_dropped": ("{} turns were not answered", ("turns_dropped", "answers")),
    "conversations_ended_at_a_tool_call": (
        "{} conversations end early, since the target's tool calls were not the recorded ones",
        ("conversations",),
    ),
    "conversations_skipped": ("{} conversations could not be tokenised, and were skipped", ()),
    "supervised_tokens_truncated": (
        "{} supervised tokens lie past --max-seq-len, and were cut off",
        ("supervised_tokens_truncated", "supervised_tokens"),
    ),
    "samples_mismatched": ("{} samples were skipped, since their media do not fit their ids", ()),
}


def losses_in(counts: Counter[str]) -> list[str]:
    said = []
    for name, (sentence, whole) in _LOSSES.items():
        if counts[name] > 0:
            amount = f"{counts[name]:,}"
            if whole:
                amount += f" of {sum(counts[each] for each in whole):,}"
            said.append(sentence.format(amount))
    for name, count in counts.items():
        if count and name.endswith(_NOT_HONOURED):
            setting = name.removesuffix(_NOT_HONOURED)
            said.append(f"the engine could not honour the {setting} of {count:,} requests")
    return said
