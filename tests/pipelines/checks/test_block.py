"""A `model` block that was copied from another model's recipe, where no config is in reach."""

import pytest
import yaml

from common.targets.published import PUBLISHED, SHAPE
from pipelines.cli import main
from tests.support.commands import ROOT
from tests.support.recipes import advised, checkpoint, codes, dry_run, profile

DOUBTED = [("warning", "model-facts-differ")]
EXAMPLE = ROOT / "examples/Qwen/Qwen3-8B.yaml"
QWEN = EXAMPLE.read_text()
# A team's own recipe, for a model that no example has.
OWL = """\
extends: eagle3
model:
  id: acme/owl-7b
  type: llama
  layers: 32
  hidden_size: 4096
  attention_heads: 32
  vocab_size: 32000
  weights: {format: bf16, gb: 13.5}
pipeline:
  global_vars: {hf_model: acme/owl-7b}
"""
MODEL = "pipeline.global_vars.hf_model"


def renamed(way, folder, text, old, new):
    """A recipe's text and overrides, with its model's name changed in one of the usual ways."""
    (folder / "base.yaml").write_text(text)
    child = f"extends: base.yaml\npipeline: {{global_vars: {{hf_model: {new}}}}}\n"
    return {
        "replace all": [text.replace(old, new)],
        "extends": [child],
        "extends, with the id": [f"{child}model: {{id: {new}}}"],
        "override": [text, f"{MODEL}={new}"],
        "override, with the id": [text, f"{MODEL}={new}", f"model.id={new}"],
        "override, without an id": [text, f"{MODEL}={new}", "model.id=null"],
    }[way]


LAYERED = ["extends", "extends, with the id", "override", "override, with the id"]


@pytest.mark.parametrize("way", [*LAYERED, "override, without an id", "replace all"])
@pytest.mark.parametrize("new", ["Qwen/Qwen3-32B", "microsoft/phi-4"])
def test_an_examples_block_is_doubted_under_another_name_until_it_is_confirmed(tmp_path, way, new):
    recipe = renamed(way, tmp_path, QWEN, "Qwen/Qwen3-8B", new)
    said = dry_run(tmp_path, *recipe)
    assert codes(said) == DOUBTED
    assert f"launch.py new {new}" in said["findings"][0]["fix"]
    assert codes(dry_run(tmp_path, *recipe, *advised(said))) == []


@pytest.mark.parametrize("way", LAYERED)
def test_any_block_is_doubted_if_a_later_layer_changes_only_the_name(tmp_path, way):
    assert (
        codes(dry_run(tmp_path, *renamed(way, tmp_path, OWL, "acme/owl-7b", "acme/cat"))) == DOUBTED
    )


def test_a_later_layer_may_bring_a_block_of_its_own(tmp_path):
    block = "model={id: acme/cat, layers: 40, hidden_size: 5120, weights: {gb: 26}}"
    assert codes(dry_run(tmp_path, OWL, f"{MODEL}=acme/cat", block)) == []


@pytest.mark.parametrize(
    ("new", "reason"),
    [
        ("acme/owl-70b", "70B parameters"),
        ("acme/owl-1.5B-chat", "1.5B parameters"),
        ("Qwen/Qwen2.5-7B", "a qwen2 model"),
        ("acme/owl-7b-FP8", "says fp8"),
        ("/models/gemma-3-27b-it", "a gemma3 model"),
    ],
)
def test_any_block_is_doubted_if_the_name_contradicts_it(tmp_path, new, reason):
    [finding] = dry_run(tmp_path, OWL.replace("acme/owl-7b", new))["findings"]
    assert reason in finding["message"]


def test_a_copy_is_doubted_although_its_size_was_corrected(tmp_path):
    copy = QWEN.replace("Qwen3-8B", "Qwen3-32B").replace("16.4", "65.5")
    assert codes(dry_run(tmp_path, copy)) == DOUBTED


def test_a_confirmation_does_not_travel_with_a_copy(tmp_path):
    tuned = QWEN.replace("Qwen/Qwen3-8B", "acme/support")
    assert codes(dry_run(tmp_path, tuned, "model.confirmed_for=acme/billing")) == DOUBTED


@pytest.mark.parametrize(
    ("example", "new"),
    [
        ("Qwen/Qwen3-8B", "acme/Qwen3-8B-support"),
        ("Qwen/Qwen3-8B", "deepseek-ai/DeepSeek-R1-0528-Qwen3-8B"),
        ("Qwen/Qwen3.5-27B", "Qwen/Qwen3.6-27B"),
        ("moonshotai/Kimi-K2.5", "moonshotai/Kimi-K2.6"),
    ],
)
@pytest.mark.parametrize("way", ["replace all", "override, with the id"])
def test_a_fine_tune_or_next_release_that_says_so_in_its_name_passes(tmp_path, example, new, way):
    text = (ROOT / f"examples/{example}.yaml").read_text()
    assert codes(dry_run(tmp_path, *renamed(way, tmp_path, text, example, new))) == []


@pytest.mark.parametrize(
    ("folder", "expected"),
    [
        ("/checkpoints/support/step-4000", []),
        ("/checkpoints/sft-20b-tokens", []),
        ("/hf-local/Qwen/Qwen3-8B-FP8", []),
        ("/models/Qwen3-32B", DOUBTED),
        ("/models/Llama-3.1-8B", DOUBTED),
        ("/models/Qwen3.5-9B", DOUBTED),
    ],
)
def test_a_folder_may_have_any_name_that_does_not_contradict_the_block(tmp_path, folder, expected):
    assert codes(dry_run(tmp_path, QWEN, f"{MODEL}={folder}")) == expected


def test_a_config_in_reach_settles_the_doubt(tmp_path):
    checkpoint(tmp_path / "mirror/acme/owl-70b")
    site = profile(tmp_path, hf_local=str(tmp_path / "mirror"))
    recipe = OWL.replace("acme/owl-7b", "/hf-local/acme/owl-70b")
    assert codes(dry_run(tmp_path, recipe, cluster=site)) == []


def test_what_new_writes_passes_where_the_checkpoint_is_out_of_reach(tmp_path):
    folder = checkpoint(tmp_path / "qwen2-70b-distilled")
    assert main(["new", str(folder), "-o", str(tmp_path / "new.yaml")]) == 0
    (folder / "config.json").unlink()
    folder.rmdir()
    text = (tmp_path / "new.yaml").read_text()
    assert codes(dry_run(tmp_path, text)) == []
    assert codes(dry_run(tmp_path, text, "model.confirmed_for=null")) == DOUBTED


def test_the_published_blocks_are_those_of_the_examples():
    blocks = [yaml.safe_load(path.read_text())["model"] for path in ROOT.glob("examples/*/*.yaml")]
    by_id = {block["id"]: block for block in blocks if "id" in block}
    for hub_id, facts in PUBLISHED.items():
        block = by_id[hub_id]
        assert [block.get(key) for key in SHAPE] == [getattr(facts, key) for key in SHAPE]
        assert block["weights"] == {"format": facts.format, "gb": facts.gb}
