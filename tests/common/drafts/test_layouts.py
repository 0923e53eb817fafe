"""Drafts as other trainers save them load as the same network, or are refused by a key."""

import json
import os

import pytest
import torch
from safetensors.torch import save_file

from common.drafts.dflash import draft as dflash
from common.drafts.eagle3 import draft as eagle3
from common.drafts.eagle3.options import LAYERS, Eagle3Options
from common.drafts.in_vllm import unread_by_vllm
from common.drafts.layouts import algorithm_in
from common.errors import StepError
from tests.common.drafts import test_dflash
from tests.common.drafts.test_eagle3 import exported, make_draft, make_target

SLIDING, FULL = "sliding_attention", "full_attention"


def rewrite(folder, config, tensors=None):
    (folder / "config.json").write_text(json.dumps(config))
    if tensors:
        save_file({k: w.clone() for k, w in tensors.items()}, folder / "model.safetensors")


def with_old_rope(config):
    base = config.pop("rope_parameters")["rope_theta"]
    return config | {"rope_theta": base, "rope_scaling": None}


def as_specforge(folder, config, tensors):
    del config[LAYERS], config["head_dim"], config["draft_positions"]
    renamed = {k.replace("layers.0.", "midlayer."): w for k, w in tensors.items()}
    rewrite(folder, with_old_rope(config), renamed)


def as_eagle(folder, config, tensors):
    del config["eagle_config"]
    rewrite(folder, with_old_rope(config) | {"architectures": ["LlamaForCausalLM"]})
    torch.save({k: w.clone() for k, w in tensors.items()}, folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()


def as_speculators(folder, config, tensors):
    outer = {key: config.pop(key) for key in (LAYERS, "draft_vocab_size", "norm_before_residual")}
    del config["eagle_config"], config["architectures"]
    named = {"speculators_model_type": "eagle3", "transformer_layer_config": config}
    rewrite(folder, outer | named, tensors | {"verifier_norm.weight": tensors["norm.weight"]})


def in_shards(folder, config, tensors):
    files = {name: f"model-{number % 2}.safetensors" for number, name in enumerate(tensors)}
    for file in set(files.values()):
        own = {f"model.{k}": w.clone() for k, w in tensors.items() if files[k] == file}
        save_file(own, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    (folder / "model.safetensors").unlink()


@pytest.mark.parametrize("save", [as_specforge, as_eagle, as_speculators, in_shards])
@torch.no_grad()
def test_each_layout_gives_the_same_logits(tmp_path, save):
    target = make_target(head_dim=16, num_attention_heads=4)
    draft = make_draft(target)
    tensors, config = exported(draft, tmp_path)
    save(tmp_path, config, tensors)
    assert algorithm_in(json.loads((tmp_path / "config.json").read_text())) == "eagle3"
    loaded = eagle3.load(tmp_path, target)
    torch.testing.assert_close(loaded.export_checks(), draft.export_checks())


def test_a_pickle_runs_no_code(tmp_path):
    class Planted:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    exported(make_draft(), tmp_path)
    (tmp_path / "model.safetensors").unlink()
    torch.save({"fc.weight": Planted()}, tmp_path / "pytorch_model.bin")
    with pytest.raises(StepError, match="could run code"):
        eagle3.load(tmp_path, make_target())
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "keys",
    [{"num_hidden_layers": 2}, {"hidden_act": "gelu"}, {"logit_scale": 2}, {"mlp_bias": True}],
)
def test_what_we_do_not_compute_is_refused_by_its_key(tmp_path, keys):
    rewrite(tmp_path, exported(make_draft(), tmp_path)[1] | keys)
    with pytest.raises(StepError, match=f"{next(iter(keys))} is"):
        eagle3.load(tmp_path, make_target())


def test_training_further_keeps_the_window_and_the_keys_that_we_do_not_read(tmp_path):
    theirs = {"sliding_window": 20, "use_sliding_window": True, "eos_token_id": [1, 2]}
    config = exported(make_draft(), tmp_path)[1] | theirs
    rewrite(tmp_path, config)
    assert unread_by_vllm(config, 4).keys() == {"use_sliding_window"}
    (tmp_path / "again").mkdir()
    draft = eagle3.reopen(Eagle3Options(), make_target(), tmp_path)
    again = exported(draft, tmp_path / "again")[1]
    assert again.items() >= theirs.items()
    assert (again["layer_types"], unread_by_vllm(again, 4)) == ([SLIDING], {})


@pytest.mark.parametrize(
    ("keys", "windows", "causal"),
    [
        ({"sliding_window": 20}, [None, None], [False, False]),
        ({"sliding_window": 20, "layer_types": [SLIDING, FULL]}, [20, None], [True, False]),
        ({"sliding_window": 20, "layer_types": [SLIDING] * 2}, [20, 20], [True, True]),
        (
            {"sliding_window": 20, "layer_types": [SLIDING] * 2, "is_causal": False},
            [20, 20],
            [False] * 2,
        ),
        ({"is_causal": True}, [None, None], [True, True]),
    ],
)
def test_a_block_drafts_masks_are_read_as_vllm_reads_them_and_kept(tmp_path, keys, windows, causal):
    rewrite(tmp_path, exported(test_dflash.make_draft(), tmp_path)[1] | keys)
    (tmp_path / "again").mkdir()
    exported(dflash.load(tmp_path, make_target()), tmp_path / "again")
    for folder in (tmp_path, tmp_path / "again"):
        config = dflash.load(folder, make_target()).model.config
        assert [config.window_of(layer) for layer in (0, 1)] == windows
        assert [config.is_causal(layer) for layer in (0, 1)] == causal
