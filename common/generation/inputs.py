"""A step's prompts, with the media that its options allow and its target takes."""

import atexit
import os
import shutil
import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from ..engines.table import EngineEntry
from ..errors import BrokenRowError, DamagedError, StepError
from ..formats.prepared import VARIABLE, PreparedFolder
from ..options.step import EngineStepOptions
from ..prompts.content import Message, kinds_in
from ..prompts.media import MediaAccess
from ..prompts.mix import is_mix
from ..prompts.prompt_set import Prompt, PromptSet, Rejects, Survey, Surveyor
from ..targets.target import Target
from .commits import pinned_rows
from .preparing import Preparation


@dataclass(frozen=True)
class PreparedPrompts(PromptSet):
    """The prompts that a helper job has prepared. An element reads only its own."""

    folder: PreparedFolder = field(kw_only=True)
    with_spare: bool = False
    """Whether the prompts follow that a mix has kept for its benchmark."""

    def _usable(self, rejects: Rejects | None) -> Iterator[Prompt]:
        yield from self.folder.read()
        if self.with_spare:
            yield from self.folder.spare()

    def survey(self, max_broken_share: float) -> Survey:
        stored = self.folder.summaries[-1].survey
        if self.blanks or (self.limit is not None and self.limit < stored.rows):
            return Surveyor(self.read()).survey(stored.broken)
        return stored

    def parts(self, wanted: Mapping[int, range]) -> Iterator[tuple[int, list[Prompt]]]:
        if self.blanks:
            yield from super().parts(wanted)
            return
        for part, ids in sorted(wanted.items()):
            prompts = list(islice(self.folder.read(ids.start), len(ids)))
            if len(prompts) < len(ids):
                raise DamagedError(self.folder.root, "lacks some of its prompts")
            yield part, self.fetched(prompts)


def source_prompts(
    options: EngineStepOptions,
    target: Target,
    source: str | None,
    limit: int | None = None,
    require: Callable[[list[Message]], None] = lambda messages: None,
) -> PromptSet:
    """The prompts as they stand in their source. A mix cannot be read so: it must be prepared."""

    def check(messages: list[Message]) -> None:
        for kind in kinds_in(messages):
            if kind not in target.shape.placeholders:
                raise BrokenRowError(f"{target.name} takes no {kind}")
        require(messages)

    return PromptSet(
        source,
        options.data_split,
        limit,
        check,
        access=MediaAccess(options.media_root, options.fetch_media, options.max_media_mb),
        read_rows=pinned_rows,
        column=options.column,
    )


def prompts_of(options: EngineStepOptions, prompts: PromptSet) -> PromptSet:
    """What a step reads in place of `prompts`: the copy that a helper job has prepared, if any.

    A step that is run by hand has no such job, and prepares a mix for itself.
    """
    root = os.environ.get(VARIABLE)
    if root and PreparedFolder(Path(root)).summaries:
        return PreparedPrompts(**vars(prompts), folder=PreparedFolder(Path(root)))
    if not is_mix(prompts.source or ""):
        return prompts
    own = Path(tempfile.mkdtemp(prefix="draftline-prompts-"))
    atexit.register(shutil.rmtree, own, ignore_errors=True)
    Preparation.of(options, prompts).add_batch(PreparedFolder(own))
    return PreparedPrompts(**vars(prompts), folder=PreparedFolder(own))


def require_media(engine: EngineEntry, target: Target, kinds: Collection[str]) -> None:
    """Fail before the engine starts, also for a package that the processor lacks."""
    if kinds and not engine.media:
        raise StepError(
            "not-supported",
            f"the prompts hold {' and '.join(sorted(kinds))}, which we cannot give to "
            f"{engine.name}. Use vLLM or transformers.",
        )
    if kinds and engine.media == "local":
        _ = target.processor
