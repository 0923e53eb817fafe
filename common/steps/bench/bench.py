"""Take the measurements that are left, and publish each as a part."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import cache, partial

from ...data.held_out import HeldOut
from ...data.parts import PartFolder
from ...data.prompts import Prompt
from ...drafts.ngram import NgramProposer
from ...engines.protocol import Decoder, Speculation, Tree
from ...speculation import Proposer
from ...targets.chat import Chat
from ...targets.target import Target
from ..job import Job
from ..share import Share
from .draft import DraftFolder
from .measurements import DRAFT, PLAIN, Measurement
from .options import BenchOptions
from .results import Measured
from .timing import Timer


def published(folder: PartFolder) -> Iterator[tuple[Measurement, list[Measured]]]:
    for part in folder.published():
        stored = json.loads(folder.path(part).read_bytes())
        yield Measurement(**stored["measurement"]), [Measured(**p) for p in stored["prompts"]]


@dataclass(frozen=True)
class Bench:
    options: BenchOptions
    target: Target
    chat: Chat
    draft: DraftFolder | None
    prompts: Sequence[Prompt]
    held_out: Sequence[HeldOut]
    planned: Sequence[Measurement]

    def _speculations(self, engine: Decoder) -> Callable[[Measurement], Speculation | None]:
        """A server never calls a proposer, so it takes drafts that we could not load ourselves."""
        options, draft = self.options, self.draft

        @cache
        def loaded() -> Callable[[], Proposer]:
            assert draft
            return draft.proposer(options.speculative_algorithm, self.target, engine)

        def proposer() -> Proposer:
            return loaded()()

        def speculation(each: Measurement) -> Speculation | None:
            if each.method != DRAFT:
                way = Speculation(each.method, each.draft_length, NgramProposer)
                return None if each.method == PLAIN else way
            tree = Tree(options.eagle_topk, options.num_draft_tokens, options.multi_layer_eagle)
            folder = str(draft.path) if draft else None
            return Speculation(
                options.speculative_algorithm, each.draft_length, proposer, folder, tree
            )

        return speculation

    def _is_reference(self, each: Measurement) -> bool:
        return each.method == PLAIN and each.concurrency == self.options.concurrency[0]

    def run(self, engine: Decoder, folder: PartFolder, share: Share, job: Job) -> None:
        timer, speculation = Timer(self.options, engine, self.chat), self._speculations(engine)
        plain = {p.prompt: p for m, ps in published(folder) if self._is_reference(m) for p in ps}
        warm = set()
        job.progress.begin("working")
        for part in list(share.left):
            each, advance = self.planned[part], partial(share.advance, [part])
            setting = (each.method, each.draft_length, each.concurrency, each.held_out)
            with job.progress.reloading():
                engine.prepare(speculation(each), afresh=setting not in warm)
                if setting not in warm and not each.held_out:
                    timer.warm_up(each.concurrency)
            warm.add(setting)
            if each.held_out:
                measured = timer.held_out(self.held_out, each.concurrency, advance)
            else:
                held_to = None if self._is_reference(each) else plain
                prompts = self.prompts[each.first : each.last]
                measured = timer.conversations(prompts, each.concurrency, held_to, advance)
            plain |= {p.prompt: p for p in measured if self._is_reference(each)}
            receipt = {"counts": {}, "hardware": engine.hardware, "dtype": engine.dtype}
            with share.publishing(part, receipt) as path:
                stored = {"measurement": asdict(each), "prompts": list(map(asdict, measured))}
                path.write_text(json.dumps(stored))
