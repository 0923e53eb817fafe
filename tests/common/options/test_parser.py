"""The one parser of the jobs and the dry run."""

import pytest

from common.benchmark.options import BenchOptions
from common.generation.options import QueryOptions
from common.options.parser import UsageError, parse, parse_or_fail
from common.states.options import DumpOptions
from common.steps.table import SCRIPTS
from tests.support.commands import ROOT

DUMP = ["--input-data", "in", "--output-dir", "out"]
TrainOptions = SCRIPTS["common/eagle3/train_eagle.sh"].options
TRAIN = ["data.offline_data_path=in", "training.output_dir=out"]
MODEL = {"HF_MODEL_CKPT": "m"}


@pytest.mark.parametrize(
    "words",
    [
        "--tensor-parallel-size 2 --trust-remote-code",
        "--tensor_parallel_size=2 --trust_remote_code=true",
        "--trust_remote_code yes --tp 2",
        "--tp_size 2 --trust-remote-code --",
    ],
)
def test_every_spelling_means_the_same(words):
    options = parse_or_fail(DumpOptions, [*words.split(), *DUMP], MODEL)
    assert (options.ranks, options.trust_remote_code, options.engine_flags) == (2, True, [])


def test_an_argument_wins_over_the_environment():
    assert parse_or_fail(DumpOptions, DUMP, MODEL).model == "m"
    assert parse_or_fail(DumpOptions, [*DUMP, "--model", "n"], MODEL).model == "n"


def test_unknown_words_before_the_separator_go_to_the_engine():
    words = ["--seed", "3", "--model", "m", "--x=1", "--", "--data", "d", "--save", "s"]
    options = parse_or_fail(QueryOptions, words, {})
    assert (options.engine_flags, options.seed) == (["--seed", "3", "--x=1"], 0)


def test_older_names_and_keys_of_a_mapping_reach_their_options():
    rope = "eagle.eagle_architecture_config.rope_scaling"
    words = [
        *TRAIN,
        "training.lr=0.5",
        "training.train_bs=4",
        f"{rope}.factor=8",
        f"{rope}.type=yarn",
    ]
    options = parse_or_fail(TrainOptions, words, {})
    assert (options.training.learning_rate, options.training.per_device_train_batch_size) == (
        0.5,
        4,
    )
    assert options.eagle.eagle_architecture_config.rope_scaling == {"factor": 8, "type": "yarn"}


def test_sound_options_are_known_beside_those_at_fault():
    parsed = parse(BenchOptions, ["--engine", "VLLM", "--tp", "4", "--draft_length", "x"], MODEL)
    assert parsed.options is None
    assert (parsed.settled["engine"], parsed.settled["tensor_parallel_size"]) == ("vllm", 4)
    assert parsed.settled["concurrency"] == [1]
    assert not {"draft_length", "data"} & parsed.settled.keys()


def test_a_job_refuses_an_option_that_it_would_otherwise_ignore():
    with pytest.raises(UsageError, match=r"eagle_architecture_config\.hidden_size=9 .* cannot run"):
        parse_or_fail(TrainOptions, [*TRAIN, "eagle.eagle_architecture_config.hidden_size=9"], {})


def test_each_declared_script_exists_and_runs_its_own_entry():
    for name in SCRIPTS:
        assert f'run_step {name} "$@"' in (ROOT / name).read_text()
