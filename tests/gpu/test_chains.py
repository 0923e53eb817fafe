"""Whole recipes on a GPU, with a tiny target."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.support.commands import states
from tests.support.mtp import save_quiet_target
from tests.support.tiny import tiny_recipe

pytestmark = pytest.mark.gpu

TRAINING = "pipeline.task_2.args.training"
CHAINS = {
    "eagle3": ("eagle3", None, []),
    "int8-muon": ("eagle3", None, ["pipeline.task_1.args.store=int8", f"{TRAINING}.optim=muon"]),
    "online": ("eagle3-online", None, []),
    "dflash": ("dflash", None, ["pipeline.global_vars.draft_layers=2"]),
    "dspark": ("dspark", None, ["pipeline.global_vars.draft_layers=2"]),
    "dflash2": ("dflash2", None, ["pipeline.global_vars.draft_layers=2"]),
    "mtp-appended": ("mtp", "deepseek", []),
    "mtp-head": ("mtp", "experts", []),
    "mtp-assistant": ("mtp", "gemma", []),
}


@pytest.mark.parametrize(("template", "kind", "changes"), CHAINS.values(), ids=CHAINS)
def test_a_chain_ends_in_a_draft_that_is_accepted(launcher, tiny_model, template, kind, changes):
    model = save_quiet_target(launcher.folder / "model", kind) if kind else tiny_model
    recipe = Path(tiny_recipe(launcher.folder, model))
    text = recipe.read_text().replace("extends: eagle3", f"extends: {template}")
    recipe.write_text(text.replace("    draft_vocab_size: 128\n", ""))
    said = launcher.local(recipe, *changes)
    assert set(states(said)) == {"succeeded"}
    scratch = Path(said["run"], "scratch")
    results = (scratch / "bench/results.json").read_text()
    assert torch.cuda.get_device_name() in results
    assert json.loads(results)["methods"]["draft"]["acceptance_length"] > 1.1
    if not kind:
        weights = load_file(scratch / "export/model.safetensors").values()
        assert {w.dtype for w in weights if w.is_floating_point()} == {torch.bfloat16}
