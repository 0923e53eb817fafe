"""A step's prompts, with the media that its options allow and its target takes."""

from collections.abc import Callable, Collection

from ..engines.table import EngineEntry
from ..errors import BrokenRowError, StepError
from ..options.step import EngineStepOptions
from ..prompts.content import Message, kinds_in
from ..prompts.media import MediaAccess
from ..prompts.prompt_set import PromptSet
from ..targets.target import Target
from .hub_copy import rows_for_run


def prompts_of(
    options: EngineStepOptions,
    target: Target,
    source: str | None,
    limit: int | None = None,
    require: Callable[[list[Message]], None] = lambda messages: None,
) -> PromptSet:
    def check(messages: list[Message]) -> None:
        for kind in kinds_in(messages):
            if kind not in target.shape.placeholders:
                raise BrokenRowError(f"{target.name} takes no {kind}")
        require(messages)

    access = MediaAccess(options.media_root, options.fetch_media, options.max_media_mb)
    return PromptSet(
        source, options.data_split, limit, check, access=access, read_rows=rows_for_run
    )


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
