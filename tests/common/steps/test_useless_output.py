"""Output that is of no use fails at the stage that made it."""

import shutil

import pytest
from safetensors.torch import load_file, save_file

from common.errors import StepError
from tests.support.commands import BENCH, QUERY, run_step
from tests.support.tiny import END, write_prompts


def with_a_nan(weights):
    weights["model.layers.2.mlp.down_proj.weight"][0, 0] = float("nan")


def mute(weights):
    weights["model.embed_tokens.weight"][:, 0] = 5
    weights["lm_head.weight"][END, 0] = 10


@pytest.mark.parametrize(
    ("spoil", "code"), [(with_a_nan, "logits-not-finite"), (mute, "empty-answers")]
)
def test_a_broken_target_fails_the_query_and_the_benchmark(tiny_model, tmp_path, spoil, code):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    weights = load_file(model / "model.safetensors")
    spoil(weights)
    save_file(weights, model / "model.safetensors", {"format": "pt"})
    given = ["--model", model, "--", "--data", write_prompts(tmp_path / "prompts.jsonl", 12)]
    with pytest.raises(StepError) as query:
        run_step(QUERY, *given, "--save", tmp_path / "data", "--max-tokens", 8)
    assert not list(tmp_path.glob("data/part-*"))
    lookup = ["--speculative-algorithm", "NGRAM", "--output-length", 8]
    with pytest.raises(StepError) as bench:
        run_step(BENCH, *given, *lookup, "--save-dir", tmp_path / "bench")
    assert query.value.code == bench.value.code == code


def test_a_rate_that_lost_its_minus_sign_fails_the_training(train, tmp_path):
    with pytest.raises(StepError, match=r"Lower training\.learning_rate"):
        train("training.lr=3e4")
    assert not (tmp_path / "a/export").exists()


def test_a_draft_that_is_merely_weak_is_exported(train):
    assert train("training.lr=1e-9")["fc.weight"].isfinite().all()
