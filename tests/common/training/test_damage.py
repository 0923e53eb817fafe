"""A step that meets a damaged file names it, and never works on what it holds."""

import json
import shutil

import pytest
import torch

from common import notices
from common.errors import DamagedError, StepError
from common.formats.parts import PartFolder
from common.samples.batch import Batch
from common.samples.stored import StoredSamples
from tests.support.commands import DUMP, QUERY, run_step


@pytest.fixture
def states(dumped, tmp_path):
    return shutil.copytree(dumped / "states", tmp_path / "states")


def zero(file, *names):
    with file.open("r+b") as stream:
        length = int.from_bytes(stream.read(8), "little")
        header = json.loads(stream.read(length))
        for name in names:
            start, end = header[name]["data_offsets"]
            stream.seek(8 + length + start)
            stream.write(bytes(end - start))


@pytest.mark.parametrize(
    "names", [["final"], ["layer_2", "checksums"], ["loss_mask"], ["input_ids"], ["keys"]]
)
def test_tensors_that_read_as_zeros_stop_training(train, states, names):
    zero(states / "part-00007.safetensors", *names)
    with pytest.raises(DamagedError, match="part-00007"):
        train(f"data.offline_data_path={states}", "training.max_steps=40")


@pytest.mark.parametrize("name", ["final", "input_ids"])
def test_damage_after_training_has_begun_is_found_too(states, name):
    source = StoredSamples(PartFolder.open(states, "hidden-states"), [0], ["final"], 128)
    Batch.of(source.read([0]))
    zero(states / "part-00000.safetensors", name)
    with pytest.raises(DamagedError, match="part-00000"):
        Batch.of(source.read([0]))


def test_a_part_that_is_purged_with_its_receipt_stops_training(train, states, monkeypatch):
    monkeypatch.setenv("DRAFTLINE_SCRATCH", str(states.parent))
    for name in ("part-00003.safetensors", "receipts/00003.json"):
        (states / name).unlink()
    with pytest.raises(DamagedError, match=r"part-00003\.safetensors is missing"):
        train(f"data.offline_data_path={states}")


def test_the_dump_takes_no_changed_or_nameless_conversations(dumped, tiny_model, tmp_path):
    data = shutil.copytree(dumped / "data", tmp_path / "data")
    words = ["--model", tiny_model, "--input-data", data, "--output-dir", tmp_path / "out"]
    part = data / "part-00000.jsonl"
    part.write_text(part.read_text().replace('"loss_mask":[0', '"loss_mask":[1', 1))
    with pytest.raises(DamagedError, match=r"part-00000\.jsonl does not match"):
        run_step(DUMP, *words)
    (data / "manifest.json").unlink()
    with pytest.raises(DamagedError, match=r"manifest\.json is missing"):
        run_step(DUMP, *words)
    other = ["--data", dumped / "prompts.jsonl", "--save", data, "--max-tokens", 2]
    with pytest.raises(StepError, match="other settings"):
        run_step(QUERY, "--model", tiny_model, "--", *other)


@pytest.mark.parametrize("name", ["model.safetensors", "optimizer.safetensors", "state.json"])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(train, tmp_path, capsys, name):
    words = ["training.save_steps=4", "training.ar_validate_steps=0"]
    whole = {key: tensor.clone() for key, tensor in train(*words).items()}
    shutil.rmtree(tmp_path / "a/export")
    file = tmp_path / "a/train/checkpoints/step-00000012" / name
    content = bytearray(file.read_bytes())
    content[-40] ^= 1
    file.write_bytes(content)
    notices.kept.clear()
    torch.testing.assert_close(train(*words), whole, rtol=0, atol=0)
    assert "starting at step 8 " in capsys.readouterr().out
    assert any(str(file) in text and "from step 8" in text for text in notices.kept)
