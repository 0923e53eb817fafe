"""The acceptance of several drafts on the same greedy answers, each beside the first draft's.

The target answers once, and each draft is teacher-forced on that. For greedy answers this counts
what decoding would, in a fraction of its time. All must read the same layers. The interval is for
the difference from the first draft of a group, from a bootstrap over the prompts.
Prints one line of JSON for each draft.
"""

import argparse
import json
import random
from pathlib import Path

from common.doctor.answers import Answerer, questions_of
from common.doctor.options import DoctorOptions
from common.doctor.scoring import AcceptedCounts, Changes, Scorer
from common.drafts.distilled_draft import DistilledDraft
from common.drafts.folder import DraftFolder
from common.drafts.table import AUTO
from common.targets.chat import Chat
from common.targets.target import Target

PROMPTS = Path(__file__).resolve().parents[1] / "examples/prompts/bench.jsonl"
DRAWS = 2000


def length_of(counts: AcceptedCounts, chosen: list[int]) -> float:
    return AcceptedCounts(
        [counts.accepted[n] for n in chosen], [counts.steps[n] for n in chosen]
    ).length


def gain_interval(first: AcceptedCounts, other: AcceptedCounts) -> list[float]:
    draw, numbers = random.Random(0), range(len(first.steps))
    draws = (draw.choices(numbers, k=len(numbers)) for _ in range(DRAWS))
    gains = sorted(length_of(other, chosen) - length_of(first, chosen) for chosen in draws)
    return [round(gains[int(DRAWS * share)], 3) for share in (0.025, 0.975)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("groups", nargs="+", help="each some drafts, with commas between them")
    parser.add_argument("--prompts", type=int, default=48)
    given = parser.parse_args()
    options = DoctorOptions(model=given.model, draft="", data=str(PROMPTS), prompts=given.prompts)
    target = Target(given.model)
    answerer = Answerer(options, target)
    texts = answerer.answer(Chat(target), questions_of(options, target))
    groups = [[DraftFolder.open(n, AUTO) for n in group.split(",")] for group in given.groups]
    samples = answerer.samples(texts, groups[0][0].load(target).layers)
    for group in groups:
        first = None
        for folder in group:
            draft = folder.load(target)
            assert isinstance(draft, DistilledDraft)
            counts = Scorer(draft, answerer.device).acceptance(samples, Changes())
            first = first or counts
            figures = {"draft": str(folder.path), "acceptance_length": round(counts.length, 3)}
            print(json.dumps(figures | {"gain_ci95": gain_interval(first, counts)}), flush=True)


if __name__ == "__main__":
    main()
