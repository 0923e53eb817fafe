"""MTP as the trainer and the bench see it. The target's family decides the kind."""

from collections.abc import Sequence
from pathlib import Path

from torch import Tensor

from ...errors import StepError
from ...targets.families import OTHER_MTP_HEADS
from ...targets.weights import TargetWeights
from ..protocol import Draft
from .appended.draft import AppendedDraft
from .assistant.draft import AssistantDraft
from .native.draft import NativeDraft
from .options import MtpOptions

_Kind = type[NativeDraft] | type[AppendedDraft] | type[AssistantDraft]
_KINDS: dict[str | None, _Kind] = {
    "appended": AppendedDraft,
    "native": NativeDraft,
    "assistant": AssistantDraft,
}


def _kind(target: TargetWeights) -> _Kind:
    kind = target.shape.family.mtp
    if kind not in _KINDS:
        raise StepError(
            "unsupported-model", f"the target is a {target.shape.type}. {OTHER_MTP_HEADS}"
        )
    return _KINDS[kind]


def create(
    options: MtpOptions, target: TargetWeights, layers: Sequence[int], token_counts: Tensor
) -> Draft:
    return _kind(target).create(options, target)


def load(folder: Path, target: TargetWeights) -> Draft:
    return reopen(MtpOptions(), target, folder)


def reopen(options: MtpOptions, target: TargetWeights, folder: Path) -> Draft:
    return _kind(target).read(options, target, folder)
