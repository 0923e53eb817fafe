"""A few of the target's own log-probabilities, which training must be able to rebuild.

A skipped norm, a wrong head or another model raises no error by itself. It only makes a poor draft.
"""

import itertools
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from ..data.names import FINAL
from ..data.parts import PartFolder
from ..data.states import open_part
from ..engines.protocol import Engine
from ..errors import StepError
from ..targets.weights import TargetWeights, target_logits

_PER_PART = 3
_CHECKED = 12
_TOKENS = 8
_LONGEST_PREFIX = 96
# In nats. In half precision, a prefix computed alone differs from the same one in a batch.
_TOLERANCE = {torch.float32: 0.02}
_HALF_TOLERANCE = 0.3


def take_probes(engine: Engine, samples: Sequence[list[int]]) -> list[dict[str, Any]]:
    probes = []
    for number, ids in enumerate(samples[:_PER_PART]):
        prefix = ids[:-1][:_LONGEST_PREFIX]
        values, tokens = engine.log_probabilities(prefix).topk(_TOKENS)
        place = {"sample": number, "position": len(prefix) - 1}
        probes.append(place | {"tokens": tokens.tolist(), "log_probabilities": values.tolist()})
    return probes


def _differences(
    dump: PartFolder, parts: Sequence[int], target: TargetWeights
) -> Iterator[tuple[float, float]]:
    """Per probe: its mean difference, and the tolerance for its type."""
    for part in parts:
        file = open_part(dump.path(part))
        for probe in dump.receipt(part)["probes"]:
            row = int(file.get_tensor("offsets")[probe["sample"]]) + probe["position"]
            final = file.get_slice(FINAL)[row : row + 1]
            rebuilt = target_logits(final, target.tensors["head"], target.shape).log_softmax(-1)
            difference = rebuilt[0, probe["tokens"]] - torch.tensor(probe["log_probabilities"])
            yield float(difference.abs().mean()), _TOLERANCE.get(final.dtype, _HALF_TOLERANCE)


def verify_probes(dump: PartFolder, parts: Sequence[int], target: TargetWeights) -> None:
    made_by = dump.manifest.settings["model"]
    if dump.manifest.facts["hidden_size"] != target.shape.hidden_size:
        raise StepError("wrong-input", f"{dump.root} holds states of another model, {made_by}")
    found = list(itertools.islice(_differences(dump, parts, target), _CHECKED))
    # The median, because in a mixture of experts one near-tie in the router moves a lot.
    if found and not statistics.median(d / tolerance for d, tolerance in found) <= 1:
        raise StepError(
            "teacher-mismatch",
            f"the head that training loaded does not reproduce the target's probabilities from "
            f"the states in {dump.root}: they differ by "
            f"{statistics.median(d for d, _ in found):.2f} nats. The dump was made with {made_by}; "
            "train with that same checkpoint.",
        )
