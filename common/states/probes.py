"""A few of the target's own log-probabilities, which the stored states must be able to rebuild.

A skipped norm, a wrong head or another model raises no error by itself. It only makes a poor draft.
"""

import itertools
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..engines.protocol import REFERENCE_TOKENS, Extractor
from ..errors import StepError
from ..formats.names import FINAL, layer_name
from ..formats.parts import PartFolder
from ..samples.stored import stored_state
from ..targets import teacher
from ..targets.chat import Media
from ..targets.weights import TargetWeights

_PER_PART = 3
_CHECKED = 12
_LONGEST_PREFIX = 96
# In nats. In half precision, a prefix computed alone differs from the same one in a batch.
_TOLERANCE = {torch.float32: 0.005}
_HALF_TOLERANCE = 0.3


@dataclass(frozen=True)
class Probe:
    """A stored final state [1, hidden], with the target's likeliest tokens after it."""

    final: Tensor
    tokens: list[int]
    log_probabilities: list[float]


StateAt = Callable[[dict[str, Any], str], Tensor]
"""From a sample's number and a position in it, and a state's name, to that state [1, hidden]."""


def stored_in(part: Path) -> StateAt:
    """A reader of single states from a part of a dump."""

    def state(place: dict[str, Any], name: str) -> Tensor:
        return stored_state(part, name, place["sample"], place["position"])

    return state


def _check_layer(layer: int, stored: Tensor, reference: Sequence[Tensor]) -> None:
    """Fail if a stored state is much nearer to another layer's `reference` than to its own.

    It compares distances and uses no tolerance, so that it holds in any precision.
    """
    if layer >= len(reference):
        return
    distances = [float((state.float() - stored.float()).norm()) for state in reference]
    nearest = distances.index(min(distances))
    if distances[nearest] < distances[layer] / 2:
        raise StepError(
            "wrong-layer",
            f"the states stored as the input of layer {layer} are those of layer {nearest} in a "
            "reference forward pass: the engine counts its layer ids differently",
        )


def take_probes(
    engine: Extractor,
    state: StateAt,
    samples: Sequence[list[int]],
    layers: Sequence[int],
    media: Mapping[int, Media],
) -> list[dict[str, Any]]:
    """Run the target on prefixes of the first samples, and give probes as a receipt holds them."""
    probes = []
    for number, ids in enumerate(samples[:_PER_PART]):
        prefix = ids[:-1]
        # A prefix must hold all of its media, so only text is shortened.
        if number not in media:
            prefix = prefix[:_LONGEST_PREFIX]
        place = {"sample": number, "position": len(prefix) - 1}
        log_probabilities, layer_inputs = engine.reference(prefix, media.get(number))
        for layer in layers:
            _check_layer(layer, state(place, layer_name(layer)), layer_inputs)
        values, tokens = log_probabilities.topk(REFERENCE_TOKENS)
        probes.append(place | {"tokens": tokens.tolist(), "log_probabilities": values.tolist()})
    return probes


def with_states(state: StateAt, taken: list[dict[str, Any]]) -> Iterator[Probe]:
    """Pair what `take_probes` gave with the final state at each of its places."""
    for probe in taken:
        yield Probe(state(probe, FINAL), probe["tokens"], probe["log_probabilities"])


def probes_of(part: Path, receipt: dict[str, Any]) -> Iterator[Probe]:
    return with_states(stored_in(part), receipt["probes"])


def first_probes(dump: PartFolder, parts: Sequence[int]) -> list[Probe]:
    every = (probe for part in parts for probe in probes_of(dump.path(part), dump.receipt(part)))
    return list(itertools.islice(every, _CHECKED))


def _difference(probes: Sequence[Probe], target: TargetWeights, norm: str | None) -> float:
    """How far, in nats, the head's log-probabilities after `norm` lie from those of the probes."""
    final = torch.cat([probe.final.float() for probe in probes])
    if norm:
        final = teacher.normalised(final, target, norm)
    rebuilt = teacher.TargetHead(target)(final).log_softmax(-1)
    # The median, because in a mixture of experts one near-tie in the router moves a lot.
    return statistics.median(
        float((log_probs[probe.tokens] - torch.tensor(probe.log_probabilities)).abs().mean())
        for log_probs, probe in zip(rebuilt, probes, strict=True)
    )


def verify_teacher(
    probes: Sequence[Probe], target: TargetWeights, settings: dict[str, Any], slack: float = 1
) -> str | None:
    """Fail unless the head rebuilds the probes. Give the final norm that the states need, if any.

    No config says reliably which kind a model uses, so the target's own figures choose it.
    """
    if not probes:
        return None
    made_by, before = settings["model"], settings["final_state"] == "before_norm"
    if probes[0].final.shape[1] != target.shape.hidden_size:
        raise StepError("wrong-input", f"the dump holds states of another model, {made_by}")
    tolerance = slack * _TOLERANCE.get(probes[0].final.dtype, _HALF_TOLERANCE)
    as_stored = _difference(probes, target, None)
    if as_stored <= tolerance and not before:
        return None
    differences = {kind: _difference(probes, target, kind) for kind in teacher.NORM_KINDS}
    best = min(differences, key=lambda kind: differences[kind])
    difference = as_stored
    if before:
        difference = differences[best]
    if difference <= tolerance:
        return best
    cause = f"Is the head that of {made_by}, which made the dump?"
    if before:
        cause = f"No known kind of final norm fits. {cause}"
    elif differences[best] <= tolerance:
        cause = "The final norm was skipped: the states are from before it."
    raise StepError(
        "teacher-mismatch",
        "the loaded head does not reproduce the target's probabilities from the stored states: "
        f"they differ by {difference:.3f} nats. {cause}",
    )
