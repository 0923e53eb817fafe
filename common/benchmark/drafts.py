"""The drafts that a benchmark measures, each under the name of its method in the results."""

from collections.abc import Mapping, Sequence

from ..drafts.folder import DraftFolder
from ..drafts.in_vllm import unread_by_vllm
from ..drafts.table import AUTO
from ..engines.table import ENGINES
from ..errors import StepError
from ..formats.results import BEFORE, DRAFT, MeasuredDraft, Point
from ..notices import warn
from ..targets.shards import Shards
from ..targets.target import Target
from .figures import best_length
from .options import BenchOptions


def drafts_beside(
    options: BenchOptions, target: Target, draft: DraftFolder | None
) -> dict[str, DraftFolder]:
    """By method, with `draft` last. A target that ships its own head is measured with that too."""
    algorithm = options.algorithm
    drafts = {method: DraftFolder.open(name, AUTO) for method, name in options.other_drafts.items()}
    if draft and options.before_model_dir:
        method = options.speculative_algorithm
        if algorithm and algorithm.drafts_blocks:
            # DSpark and DFlash 2 may have started from a DFlash draft.
            method = AUTO
        drafts[BEFORE] = DraftFolder.open(options.before_model_dir, method)
    elif algorithm and algorithm.is_part_of_target:
        own_head = DraftFolder.own_head(target, algorithm)
        if draft is None:
            draft = own_head
        elif Shards(target).has_head:
            drafts[BEFORE] = own_head
    if draft:
        drafts[DRAFT] = draft
    return drafts


def require_right_draft(options: BenchOptions, draft: DraftFolder, target: Target) -> None:
    """Fail before any server starts, if the engine would compute the draft wrongly.

    A key that vLLM only looks for elsewhere gives a warning: it is so with many published drafts,
    and the figures are then those that their users get.
    """
    if draft.is_target or draft.is_whole_model:
        return
    name, algorithm = options.speculative_algorithm, draft.algorithm
    if algorithm:
        name = algorithm.name
    faults = ENGINES[options.engine].draft_faults(name, draft.config, target.shape.vocab_size)
    if faults:
        raise StepError(
            "not-supported",
            f"the acceptance of {draft.path} would be wrong: {'. '.join(faults.values())}. "
            "With --engine VLLM or HF, it is computed as it was trained.",
        )
    if options.is_tree and options.engine == "hf" and not (algorithm and algorithm.drafts_trees):
        raise StepError("bad-argument", f"on --engine HF, {draft.path} ({name}) drafts no tree")
    if options.engine == "vllm":
        for fault in unread_by_vllm(draft.config, target.shape.layers).values():
            warn(f"{draft.path}: {fault}.")


def measured_drafts(
    options: BenchOptions, drafts: Mapping[str, DraftFolder], sweep: Sequence[Point]
) -> dict[str, MeasuredDraft]:
    """What the results say about each draft that was named."""
    first = [point for point in sweep if point.concurrency == sweep[0].concurrency]
    found = {}
    for method, name in {DRAFT: options.draft_model_dir, **options.other_drafts}.items():
        draft = drafts.get(method)
        if not (name and draft and draft.algorithm):
            continue
        own = {
            point.draft_length: point.methods[method] for point in first if method in point.methods
        }
        # A length that was only tried on a sample does not compete.
        most = max(figures.prompts for figures in own.values())
        whole = {n: each.speedup for n, each in own.items() if each.prompts == most}
        found[method] = MeasuredDraft(
            name=name,
            algorithm=draft.algorithm.name,
            is_whole_model=draft.is_whole_model,
            draft_length=best_length(whole),
        )
    return found
