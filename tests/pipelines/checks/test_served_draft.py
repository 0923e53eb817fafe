"""The dry run refuses a draft that the benchmark's engine would compute wrongly."""

import json

import pytest

from tests.support.recipes import EAGLE3, checkpoint, dry_run, errors, only_error

ON_SGLANG = "pipeline.global_vars.bench_engine=sglang"
DFLASH = EAGLE3.replace("eagle3", "dflash")
NORM = "eagle.eagle_architecture_config.norm_before_residual"


@pytest.mark.parametrize(
    ("recipe", "line"),
    [
        (DFLASH, "    draft_vocab_size: 4096\n"),
        (EAGLE3, f"  task_2: {{args: {{{NORM}: true}}}}\n"),
    ],
)
def test_the_training_option_that_sglang_ignores_is_refused_at_its_line(tmp_path, recipe, line):
    assert not errors(dry_run(tmp_path, recipe, ON_SGLANG))
    assert not errors(dry_run(tmp_path, recipe + line, "pipeline.global_vars.bench_engine=vllm"))
    finding = only_error(dry_run(tmp_path, recipe + line, ON_SGLANG))
    assert (finding["code"], finding["line"]) == ("draft-not-supported", recipe.count("\n") + 1)


def test_a_vocabulary_as_large_as_the_targets_is_not_reduced(tmp_path):
    model = f"pipeline.global_vars.hf_model={checkpoint(tmp_path / 'model')}"
    assert not errors(dry_run(tmp_path, DFLASH + "    draft_vocab_size: 32000\n", ON_SGLANG, model))


def test_a_draft_on_this_machine_is_judged_by_its_config(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"norm_before_residual": True}))
    said = dry_run(tmp_path, EAGLE3, ON_SGLANG, f"pipeline.task_3.args.draft-model-dir={tmp_path}")
    assert only_error(said)["code"] == "draft-not-supported"
