"""Every example's command lines, and each kind of request, pass the engines' own parsers."""

import pytest

from common.engines.server_options import SGLANG_FLAGS, VLLM_FLAGS, VLLM_REMOVED_FLAGS
from common.options.declaration import canonical
from tests.contracts import sent
from tests.support.releases import probe, releases, version_of

pytestmark = pytest.mark.contract

FINE = {"faults": []}
# Each probe is also given these, to show that it can fail.
WRONG_FOR_VLLM = {
    "wrong flag": {"words": ["m", "--no-such-flag"]},
    "wrong method": {"words": ["m", "--speculative-config", '{"method": "owl"}']},
    "wrong field": {"path": "/v1/completions", "body": {"prompt": [1], "owl": True}},
}
DFLASH = "--model-path m --speculative-algorithm DFLASH --speculative-draft-model-path d"
WRONG_FOR_SGLANG = {
    "wrong steps": {"words": [*DFLASH.split(), "--speculative-num-steps", "7"]},
    "wrong field": {"body": {"input_ids": [1], "sampling_params": {"owl": 1}}},
}


@pytest.fixture(scope="module", params=releases("vllm"))
def vllm_said(request, vllm, tiny_model, tmp_path_factory):
    cases = {name: {"words": each.words[1:]} for name, each in sent.commands("vllm").items()}
    cases |= sent.vllm_bodies(tiny_model) | WRONG_FOR_VLLM | {"known": {}}
    folder = tmp_path_factory.mktemp("vllm")
    return version_of(request.param), probe("vllm_parsers.py", request.param, cases, vllm, folder)


@pytest.fixture(scope="module", params=releases("sglang"))
def sglang_said(request, vllm, tmp_path_factory):
    cases = {name: {"words": each.words} for name, each in sent.commands("sglang").items()}
    cases |= sent.sglang_bodies() | WRONG_FOR_SGLANG | {"known": {}}
    folder = tmp_path_factory.mktemp("sglang")
    return probe("sglang_parsers.py", request.param, cases, vllm, folder)


def faulty(said):
    return {name: answer for name, answer in said.items() if answer != FINE and name != "known"}


def test_vllm_takes_all_that_the_examples_send(vllm_said):
    _, said = vllm_said
    assert {name.split()[0] for name in said} > {
        path.stem for path in sent.EXAMPLES if "vllm-openai" in path.read_text()
    }
    assert {n: each for n, each in faulty(said).items() if n not in WRONG_FOR_VLLM} == {}
    assert faulty(said).keys() == WRONG_FOR_VLLM.keys()


def test_vllm_has_the_flags_that_the_dry_run_knows(vllm_said):
    version, said = vllm_said
    flags = set(map(canonical, said["known"]["flags"]))
    assert VLLM_FLAGS - flags == set()
    removed = {name for name, first in VLLM_REMOVED_FLAGS.items() if first <= version}
    assert VLLM_REMOVED_FLAGS.keys() - flags == removed


def test_vllm_reads_the_variables_that_it_is_given(vllm_said):
    given = {name for command in sent.commands("vllm").values() for name in command.environment}
    assert given
    assert given - set(vllm_said[1]["known"]["variables"]) == set()


def test_sglang_takes_all_that_the_examples_would_send(sglang_said):
    assert any("dflash bench draft" in name for name in sglang_said)
    assert {n: each for n, each in faulty(sglang_said).items() if n not in WRONG_FOR_SGLANG} == {}
    assert faulty(sglang_said).keys() == WRONG_FOR_SGLANG.keys()


def test_sglang_has_the_flags_that_the_dry_run_knows(sglang_said):
    assert SGLANG_FLAGS - set(map(canonical, sglang_said["known"]["flags"])) == set()
