"""The doctor's order of work: the files first, and then the trials."""

from collections.abc import Callable
from dataclasses import dataclass, field

from ..drafts.distilled_draft import DistilledDraft
from ..drafts.folder import DraftFolder
from ..drafts.network import RotaryDraftNetwork
from ..drafts.protocol import module_of
from ..drafts.table import AUTO
from ..errors import DamagedError, StepError
from ..targets.target import Target
from ..targets.weights import TargetWeights
from .diagnosis import DraftFault
from .files import short_reach, stored_faults, unread_keys
from .options import DoctorOptions
from .origins import other_weights
from .trials import Trials

# Below this acceptance length, a draft is of no use whatever its settings.
_USELESS = 1.1
_CANNOT_LOAD = {
    "wrong-input": ("layers", "Name layers that the target has, or use a draft made for it"),
    "unsupported-draft": ("layout", "Take the config and the weights from the same checkpoint"),
}


@dataclass
class Examination:
    """All that the doctor has found. The figures are None if no trial ran."""

    found: list[DraftFault] = field(default_factory=list)
    algorithm: str | None = None
    prompts: int | None = None
    draft_length: int | None = None
    acceptance_length: float | None = None
    in_training: float | None = None
    """The acceptance length on held-out answers that an export of ours records."""


def _opened(name: str, found: list[DraftFault]) -> DraftFolder:
    """An export whose weights have changed is examined too: someone may have edited them."""
    try:
        return DraftFolder.open(name, AUTO)
    except DamagedError as error:
        fix = "Unless you changed it yourself, copy the export again"
        found.append(DraftFault("changed-file", f"it is not as it was exported: {error}", fix))
        return DraftFolder.open(name, AUTO, verify=False)


def _try(trials: Trials, result: Examination) -> None:
    result.prompts, result.acceptance_length = len(trials.texts), trials.as_stored.length
    for diagnosis in trials.run():
        # A trial's figures say more than the files did.
        if diagnosis.cause == "target":
            result.found = [each for each in result.found if each.cause != "target"]
        result.found.append(diagnosis)
    reached = [trials.cured.length, *(each.acceptance_after or 0 for each in result.found)]
    if max(reached) < _USELESS:
        text = "hardly any of its tokens is accepted, and no trial brings that back"
        fix = (
            "If you know the model that it was made for, name it with --trained-for. Otherwise its "
            "weights are wrong or it has learnt little: train a new draft"
        )
        result.found.append(DraftFault("unexplained", text, fix))


def examine(options: DoctorOptions, say: Callable[[str], None]) -> Examination:
    """`say` is told what is being done."""
    result = Examination()
    target = Target(options.model, options.trust_remote_code, options.lora)
    say("Checking the files")
    folder, shape = _opened(options.draft, result.found), target.shape
    assert folder.algorithm
    result.algorithm = folder.algorithm.name
    if folder.export:
        result.in_training = folder.export.held_out.get("acceptance_length")
    weights = TargetWeights.load(target, folder.algorithm.target_weights)
    try:
        faults = stored_faults(folder, shape)
        if faults:
            result.found += faults
            return result
        draft = module_of(folder.algorithm).load(folder.path, weights)
    except StepError as error:
        if error.code not in _CANNOT_LOAD:
            raise
        cause, fix = _CANNOT_LOAD[error.code]
        result.found.append(DraftFault(cause, " ".join(str(error).split()), fix))
        return result
    assert isinstance(draft, DistilledDraft)
    result.draft_length = draft.length
    result.found += [*unread_keys(folder, shape, options.engine), *other_weights(folder, target)]
    if isinstance(draft.model, RotaryDraftNetwork) and not folder.algorithm.is_part_of_target:
        result.found += short_reach(draft.model, target, options)
    if not options.files_only:
        _try(Trials(options, folder, draft, weights, say), result)
    return result
