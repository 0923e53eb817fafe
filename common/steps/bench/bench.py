"""Take the measurements that are left, and publish each as a part."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cache, partial

from ...data.held_out import HeldOut
from ...data.parts import PartFolder
from ...data.prompts import Prompt
from ...drafts.ngram import NgramProposer
from ...engines.protocol import Decoder, Speculation, Tree
from ...targets.chat import Chat
from ...targets.target import Target
from ..job import Job
from ..share import Share
from .draft import DraftFolder
from .measurements import BEFORE, DRAFT, PLAIN, Measurement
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
    drafts: Mapping[str, DraftFolder]
    """By method."""
    prompts: Sequence[Prompt]
    held_out: Sequence[HeldOut]
    planned: Sequence[Measurement]

    def _speculations(self, engine: Decoder) -> Callable[[Measurement], Speculation | None]:
        """A server never calls a proposer, so it takes drafts that we could not load ourselves."""
        options, algorithm = self.options, self.options.speculative_algorithm
        tree = Tree(options.eagle_topk, options.num_draft_tokens, options.multi_layer_eagle)

        @cache
        def drafting(method: str) -> Speculation:
            if (draft := self.drafts.get(method)) is None:
                return Speculation(algorithm, 0, tree=tree)
            loaded = cache(partial(draft.proposer, algorithm, self.target, engine))
            folder = None if draft.is_target else str(draft.path)
            is_whole = algorithm == "mtp" and folder is not None and draft.is_whole_model
            return Speculation(algorithm, 0, lambda: loaded()(), folder, tree, is_whole)

        def speculation(each: Measurement) -> Speculation | None:
            if each.method in (BEFORE, DRAFT):
                return replace(drafting(each.method), length=each.draft_length)
            way = Speculation(each.method, each.draft_length, NgramProposer)
            return None if each.method == PLAIN else way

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
