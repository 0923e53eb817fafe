"""The preflight's question to the Hub, from a step's declaration to the exit status."""

import pytest

from common.benchmark.options import BenchOptions
from common.generation.hub_copy import rows_for_run
from common.generation.options import QueryOptions
from common.options.step import HubSource
from common.steps.reach import main

MT_BENCH = "acme/mt-bench/question.jsonl"
VALUES = {"model": "acme/owl", "data": MT_BENCH, "draft_model_dir": "/scratchspace/export"}
WORDS = [word for source in BenchOptions.hub_sources(VALUES) for word in source.arguments]


@pytest.fixture(autouse=True)
def repositories(hub):
    hub.push("acme/owl", {"config.json": b"{}"})
    hub.push("acme/mt-bench", {"question.jsonl": b'{"turns": ["Why?", "And then?"]}\n'})


def test_a_step_declares_its_sources_on_the_hub_and_no_path():
    assert set(BenchOptions.hub_sources(VALUES)) == {
        HubSource("model", "acme/owl"),
        HubSource("prompts", MT_BENCH),
    }
    values = {"model": "/models/owl", "data": "acme/chat:en", "data_split": "test"}
    (source,) = QueryOptions.hub_sources(values)
    assert source.arguments == ("--prompts", "acme/chat:en", "test")


def test_after_the_preflight_the_benchmarks_prompts_need_no_hub(hub):
    assert main(WORDS) == 0
    hub.fault = lambda request: 429
    assert [row.value for row in rows_for_run(MT_BENCH, None)] == [{"turns": ["Why?", "And then?"]}]


@pytest.mark.parametrize("repository", ["acme/owl", "acme/mt-bench"])
@pytest.mark.parametrize(("fault", "status"), [(429, 75), (502, 75), (401, 1), (404, 1)])
def test_it_exits_as_a_step_would(hub, capsys, repository, fault, status):
    hub.fault = lambda request: fault if repository in request else None
    assert main(WORDS) == status
    message = capsys.readouterr().err.partition("error[")[2]
    assert repository in message
    assert f"answered {fault}" in message
