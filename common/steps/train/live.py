"""Samples whose states a frozen target computes as training asks for them."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from torch import Tensor

from ...data.manifest import Manifest
from ...data.names import FINAL, INPUT_IDS, layer_name
from ...data.parts import PartFolder
from ...data.samples import Sample, Source
from ...engines.flags import Flags
from ...engines.protocol import Extractor
from ...engines.table import ENGINES
from ...errors import StepError
from ...targets.target import Target
from ...targets.weights import TargetWeights
from ..dump.inputs import open_input
from ..dump.media import MediaCheck
from ..dump.part import check_states, kept_samples, writer_of
from ..probes import live_probes, verify_teacher
from .around import STATES_URL, dump_options, launch_of
from .options import TrainOptions
from .team import Team

_PROBED_SAMPLES = 3


def tokens_of(options: TrainOptions, target: Target, team: Team) -> tuple[PartFolder, list[int]]:
    """The conversations as a dump without states, so that they are read and tokenised once.

    With its parts, because a network file system may not list another node's at once.
    """
    source = open_input(dump_options(options), target, ENGINES["hf"])
    if source.media:
        said = "the conversations hold media, whose states only a dump computes"
        raise StepError("not-supported", f"{said}: set data.offline_data_path")
    length, check = launch_of(options, target).length, MediaCheck(target, source.chat, 0)
    settings = source.settings | {"length": length, "rows": source.rows}
    facts = {"rows": source.rows, "part_size": source.part_size}
    manifest = Manifest("hidden-states", settings, source.planned, facts)
    root = Path(options.training.output_dir, f"tokens-{manifest.digest}")
    folder = PartFolder.create(root, manifest)
    own = set(source.available[team.rank :: team.size]) - set(folder.published())
    for part, conversations in source.read(sorted(own)) if own else ():
        samples, counts = kept_samples(conversations, length, check)
        with folder.publishing(part, {"counts": counts}) as path, path.open("wb") as stream:
            writer_of(stream, samples).finish_without_states()
    team.any(False)
    return folder, source.available


def extractor_of(
    options: TrainOptions, target: Target, layers: list[int], team: Team, stack: ExitStack
) -> Extractor:
    launch = launch_of(options, target)
    if options.data.engine == "hf":
        own = Flags.of({"device-map": str(team.device)})
        launch = replace(launch, flags=own | launch.flags)
    else:
        launch = replace(launch, url=os.environ[STATES_URL])
    return stack.enter_context(ENGINES[options.data.engine].load().extracting(launch, layers))


class LiveSamples:
    """`tokens` gives the ids and masks."""

    def __init__(self, tokens: Source, engine: Extractor, layers: list[int], batch: int) -> None:
        self.index = tokens.index
        self._tokens, self._engine, self._layers, self._batch = tokens, engine, layers, batch

    def read(self, numbers: Sequence[int]) -> list[Sample]:
        samples = self._tokens.read(numbers)
        ids = [sample.tensors[INPUT_IDS].tolist() for sample in samples]
        for place, states in self._engine.extract(ids, self._layers, self._batch):
            samples[place].tensors.update(states)
        return samples

    def tokens(self, number: int) -> tuple[Tensor, Tensor]:
        return self._tokens.tokens(number)

    def verify(self, weights: TargetWeights, settings: dict[str, str]) -> str | None:
        """The dump's checks, on a few samples: later ones would make each step wait for the GPU.

        Gives the kind of final norm that the states still need, if any.
        """
        samples = [
            each.tensors for each in self.read(range(len(self.index.keys))[:_PROBED_SAMPLES])
        ]
        names = [*map(layer_name, self._layers), FINAL]
        for sample in samples:
            shape = (len(sample[INPUT_IDS]), weights.shape.hidden_size)
            if problem := check_states(sample, names, shape):
                raise StepError("bad-states", f"the live target's {problem}")
        probes = live_probes(self._engine, samples, self._layers)
        return verify_teacher(probes, weights, settings, slack=3)
