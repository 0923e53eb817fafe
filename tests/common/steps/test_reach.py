"""The preflight's question to the Hub, from a step's declaration to the exit status."""

import pytest

from common.benchmark.options import BenchOptions
from common.options.step import HubSource
from common.steps.reach import main

VALUES = {
    "model": "acme/owl",
    "lora": "acme/support",
    "data": "acme/mt-bench/question.jsonl",
    "draft_model_dir": "/scratchspace/export",
}
WORDS = [word for source in BenchOptions.hub_sources(VALUES) for word in source.arguments]


@pytest.fixture(autouse=True)
def repositories(hub):
    hub.push("acme/owl", {"config.json": b"{}"})
    hub.push("acme/support", {"adapter_config.json": b"{}", "adapter_model.safetensors": b"0"})


def test_a_step_declares_its_weights_on_the_hub_and_no_path():
    assert set(BenchOptions.hub_sources(VALUES)) == {
        HubSource("model", "acme/owl"),
        HubSource("adapter", "acme/support"),
    }


def test_it_passes_when_the_hub_gives_all():
    assert main(WORDS) == 0


@pytest.mark.parametrize("repository", ["acme/owl", "acme/support"])
@pytest.mark.parametrize(("fault", "status"), [(429, 75), (502, 75), (401, 1), (404, 1)])
def test_it_exits_as_a_step_would(hub, capsys, repository, fault, status):
    hub.fault = lambda request: fault if repository in request else None
    assert main(WORDS) == status
    message = capsys.readouterr().err.partition("error[")[2]
    assert repository in message
    assert f"answered {fault}" in message
