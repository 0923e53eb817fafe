"""The warning of a step that has too few cores for its GPUs."""

import os

import pytest
import torch

from common.generation.options import QueryOptions
from common.runtime.cores import warn_of_few_cores
from common.targets.twin.options import TwinOptions
from common.training.options import TrainOptions


@pytest.mark.parametrize(
    ("options", "engine", "gpus", "cores", "needed"),
    [
        (QueryOptions, "vllm", 8, 1, 11),
        (QueryOptions, "vllm", 8, 11, None),
        (QueryOptions, "vllm", 0, 1, None),
        (QueryOptions, "hf", 8, 2, None),
        (QueryOptions, "hf", 1, 1, 2),
        (TrainOptions, None, 4, 4, 5),
        (TwinOptions, None, 4, 1, None),
    ],
)
def test_a_step_on_gpus_says_how_many_cores_it_needs(
    monkeypatch, capsys, options, engine, gpus, cores, needed
):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(cores)))
    warn_of_few_cores(options.model_construct(), engine)
    said = capsys.readouterr().out
    if needed:
        assert f"cpus_per_task to at least {needed}." in said
    else:
        assert not said
