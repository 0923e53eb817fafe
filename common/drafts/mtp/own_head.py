"""What the MTP heads share that lie in the target's own checkpoint."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor

from ...errors import StepError
from ...samples.batch import Batch
from ...targets.target import Target
from ...targets.weights import TargetWeights
from ..chain.draft import ChainDraft
from ..chain.network import ChainNetwork
from ..chain.proposer import ChainProposer
from ..chain.unroll import Anchors, check_alignment, unroll
from .export_checks import export_checks
from .options import MtpOptions


@contextmanager
def refusing_a_misfit(checkpoint: object) -> Iterator[None]:
    """Turn a missing or misshapen tensor of a stored head into an error that names its source."""
    try:
        yield
    except (KeyError, RuntimeError) as error:
        message = f"the MTP head of {checkpoint} does not fit the target's config: {error!s:.500}"
        raise StepError("unsupported-draft", message) from None


class OwnHeadDraft(ChainDraft):
    """A draft whose export is the target's whole checkpoint, with the new head."""

    model: ChainNetwork
    exports_the_target = True

    def __init__(self, model: ChainNetwork, target: TargetWeights, options: MtpOptions) -> None:
        check_alignment()
        super().__init__(model, target, options, options.mtp_step_weights)
        self._source = target.source

    def checkpoint(self) -> Target:
        """The saved target, into which an export puts the head."""
        if self._source is None:
            raise StepError("missing-input", "a target's own head needs its saved checkpoint")
        return self._source

    def follow(self, target: TargetWeights) -> None:
        super().follow(target)
        self._source = target.source

    def unrolled(self, batch: Batch, anchors: Anchors) -> Iterator[Tensor]:
        return unroll(self.model, batch, anchors)

    def export_checks(self) -> dict[str, Tensor]:
        return export_checks(self)

    def proposer(self) -> ChainProposer:
        return ChainProposer(self.model)
