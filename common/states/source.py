"""The source of hidden states: a running target, with the checks on what it gives.

A dump and online training both take their states from here.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..engines.launch import Launch
from ..engines.protocol import Extractor
from ..engines.table import EngineEntry
from ..errors import StepError
from ..formats.names import FINAL, layer_name
from ..targets.chat import Media
from ..targets.target import Target
from ..targets.weights import TargetWeights
from .probes import Probe, StateAt, take_probes, verify_teacher

# A factor on the usual tolerance. With only a few probes, only a gross fault counts.
_SLACK = 3


def _fault(states: Mapping[str, Tensor], name: str, shape: tuple[int, int]) -> str:
    """What is wrong with the state `name`, which should be [tokens, hidden]. Empty if nothing."""
    if name not in states:
        return "is missing"
    state = states[name]
    if state.shape != shape:
        return f"has the shape {tuple(state.shape)}, not one row per token: {shape}"
    if not torch.isfinite(state).all():
        return "is not finite; with float16, try bfloat16"
    zero = ~state.any(dim=-1)
    # Layer 0 is the embedding, and that of a padding token is often zero by design.
    if zero.all() or (zero.any() and name != layer_name(0)):
        return f"is all zero at token {int(zero.nonzero()[0])}"
    return ""


@dataclass(frozen=True)
class StateSource:
    engine: Extractor
    target: Target
    layers: list[int]
    """The layers whose inputs it gives, beside the final state."""
    final_state: str
    """Whether that is `after_norm` or `before_norm`."""

    def extract(
        self, samples: Sequence[list[int]], batch_tokens: int, media: Mapping[int, Media]
    ) -> Iterator[tuple[int, dict[str, Tensor]]]:
        """Each sample's place in `samples`, and its states [tokens, hidden], in any order."""
        return self.engine.extract(samples, self.layers, batch_tokens, media)

    def check(self, states: Mapping[str, Tensor], tokens: int, whose: str) -> None:
        """Fail unless one sample's states are whole and finite. It waits for the GPU."""
        for name in (*map(layer_name, self.layers), FINAL):
            fault = _fault(states, name, (tokens, self.target.shape.hidden_size))
            if fault:
                raise StepError("bad-states", f"{whose} {name} {fault}")

    def take_probes(
        self, state: StateAt, samples: Sequence[list[int]], media: Mapping[int, Media]
    ) -> list[dict[str, Any]]:
        """Ask the target for its own log-probabilities at a few places in these samples."""
        return take_probes(self.engine, state, samples, self.layers, media)

    def verify(self, probes: Sequence[Probe], weights: TargetWeights) -> str | None:
        """Fail unless the head rebuilds the probes. Gives the final norm that the states need."""
        made = {"model": self.target.name, "final_state": self.final_state}
        return verify_teacher(probes, weights, made, _SLACK)


@contextmanager
def open_source(entry: EngineEntry, launch: Launch, layers: list[int]) -> Iterator[StateSource]:
    """Start the engine, or with `launch.url`, join the server that `shared_server` started."""
    with entry.load().extracting(launch, layers) as engine:
        yield StateSource(engine, launch.target, layers, entry.final_state)


@contextmanager
def shared_server(entry: EngineEntry, launch: Launch, layers: list[int]) -> Iterator[str]:
    """Start a server of states for all processes of this node, and give its URL."""
    with entry.load().serving_states(launch, layers) as connection:
        assert connection.process
        yield connection.process.url
