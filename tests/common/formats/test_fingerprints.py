"""A fingerprint follows an input's content, and not its path or its layout."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from common.formats.fingerprints import checkpoint_fingerprint, input_fingerprints
from tests.support.tiny import tiny_network, write_prompts


def fingerprint(path):
    return input_fingerprints([str(path)], [".jsonl"])[str(path)]


def test_a_change_to_any_one_tensor_or_to_the_config_changes_it(tmp_path, tiny_model):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    seen, tensors = {checkpoint_fingerprint(model)}, load_file(tiny_model / "model.safetensors")
    assert seen == {checkpoint_fingerprint(tiny_model)}
    for name, tensor in tensors.items():
        save_file(
            tensors | {name: tensor + 1e-4 * torch.rand_like(tensor)}, model / "model.safetensors"
        )
        seen.add(checkpoint_fingerprint(model))
    config = model / "config.json"
    config.write_text(config.read_text().replace("512", "256"))
    assert len({*seen, checkpoint_fingerprint(model)}) == len(tensors) + 2


def test_the_same_weights_in_other_shards_have_the_same_one(tmp_path, tiny_model):
    tiny_network().save_pretrained(tmp_path, max_shard_size="100KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 3
    assert checkpoint_fingerprint(tmp_path) == checkpoint_fingerprint(tiny_model) is not None


def test_as_an_input_a_model_counts_with_its_chat_template_but_not_its_card(tmp_path, tiny_model):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    (model / "README.md").write_text("A card")
    assert fingerprint(model) == fingerprint(tiny_model)
    (model / "chat_template.jinja").write_text("{{ messages }}")
    assert fingerprint(model) != fingerprint(tiny_model)


@pytest.mark.parametrize("content", [b"", b"\xff" * 64, b"\x02" + b"\0" * 7 + b"[]"])
def test_damaged_weights_have_another_one(tmp_path, tiny_model, content):
    shutil.copy(tiny_model / "config.json", tmp_path)
    (tmp_path / "model.safetensors").write_bytes(content)
    assert checkpoint_fingerprint(tmp_path) not in (None, checkpoint_fingerprint(tiny_model))


def test_a_folder_of_prompts_counts_by_its_data_files_at_any_depth(tmp_path):
    (tmp_path / "monday").mkdir()
    file = write_prompts(tmp_path / "monday/a.jsonl", 9)
    before = fingerprint(tmp_path)
    (tmp_path / "notes.md").write_text("No data")
    assert fingerprint(tmp_path) == before
    file.write_text(file.read_text().replace("Say", "Ask", 1))
    assert fingerprint(tmp_path) != before


def test_a_shard_in_a_linked_folder_counts(tmp_path):
    prompts, elsewhere = tmp_path / "prompts", tmp_path / "elsewhere"
    prompts.mkdir()
    elsewhere.mkdir()
    (prompts / "more").symlink_to(elsewhere)
    (elsewhere / "back").symlink_to(prompts)
    found = []
    for text in ("Why?", "How?"):
        (elsewhere / "a.txt").write_text(text)
        found.append(input_fingerprints([str(prompts)], [".txt"])[str(prompts)])
    assert found[0] != found[1]
