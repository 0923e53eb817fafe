"""Dumps in Model-Optimizer's form, made here straight from transformers."""

import os
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

from common.errors import StepError
from common.training.split import Split
from tests.support.commands import conversations
from tests.support.tiny import save_tiny_model
from tests.support.training import metrics

LAYER_IDS = "eagle.eagle_architecture_config.eagle_aux_hidden_state_layer_ids"


@pytest.fixture(scope="module")
def made(tmp_path_factory, dumped, tiny_model):
    folder, model = tmp_path_factory.mktemp("pt"), AutoModelForCausalLM.from_pretrained(tiny_model)
    for conversation in conversations(dumped / "data"):
        tensors = {name: torch.tensor(v) for name, v in conversation["samples"][0].items()}
        with torch.no_grad():
            states = model(tensors["input_ids"][None], output_hidden_states=True).hidden_states
        tensors["hidden_states"] = states[-1][0]
        tensors["aux_hidden_states"] = torch.cat(states[1:4], dim=-1)[0]
        torch.save(tensors | {"conversation_id": "x"}, folder / f"{conversation['id']:03d}.pt")
    return folder


@pytest.fixture
def folder(made, tmp_path):
    return shutil.copytree(made, tmp_path / "pt")


@pytest.fixture
def train_on_pt(train, folder, tiny_model):
    given = (f"data.offline_data_path={folder}", f"model.model_name_or_path={tiny_model}")
    return lambda *words: train(*given, *words, name="pt-run")


def test_their_dump_trains_as_ours_does(train, train_on_pt, tmp_path, monkeypatch):
    # The two kinds of dump have other keys, and so would hold out other samples.
    same = Split(training=list(range(36)), validation=[38, 39], reserved=[])
    monkeypatch.setattr("common.training.train.split", lambda *_: same)
    train(), train_on_pt()
    ours = metrics(tmp_path / "a", "loss")
    assert metrics(tmp_path / "pt-run", "loss") == pytest.approx(ours, rel=1e-3)


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_nothing_in_a_file_is_run(train_on_pt, folder, tmp_path):
    stored = torch.load(folder / "007.pt")
    torch.save(stored | {"note": MakesAFolder(tmp_path / "ran")}, folder / "007.pt")
    with pytest.raises(StepError, match=r"007\.pt holds objects other than tensors"):
        train_on_pt()
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda s: [s], "lacks the tensor input_ids"),
        (lambda s: s | {"aux_hidden_states": None}, "lacks the tensor aux_hidden_states"),
        (lambda s: s | {"hidden_states": s["hidden_states"][1:]}, "hidden_states has the shape"),
        (lambda s: s | {"input_ids": s["input_ids"] + 1000}, "outside the target's vocabulary"),
    ],
)
def test_a_wrong_file_is_named(train_on_pt, folder, change, message):
    torch.save(change(torch.load(folder / "007.pt")), folder / "007.pt")
    with pytest.raises(StepError, match=rf"007\.pt.*{message}"):
        train_on_pt()


@pytest.mark.parametrize("size", [0, 3000])
def test_a_file_that_was_cut_short_is_named(train_on_pt, folder, size):
    os.truncate(folder / "007.pt", size)
    with pytest.raises(StepError, match=r"007\.pt is cut short"):
        train_on_pt()


def test_the_layers_are_the_callers_word_and_must_fit(train_on_pt, folder):
    with pytest.raises(StepError, match=r"aux_hidden_states has the shape.*2 layers"):
        train_on_pt(f"{LAYER_IDS}=[0,1]")
    for path in folder.iterdir():
        stored = torch.load(path)
        torch.save(stored | {"aux_hidden_states": stored["aux_hidden_states"][:, :128]}, path)
    assert train_on_pt(f"{LAYER_IDS}=[0,1]")["fc.weight"].shape == (64, 128)


def test_a_dump_of_another_model_is_refused(train_on_pt, tmp_path):
    other = save_tiny_model(tmp_path / "other", seed=1)
    with pytest.raises(StepError, match="hardly better than chance"):
        train_on_pt(f"model.model_name_or_path={other}")


def test_the_dry_run_accepts_such_a_folder(launcher, made, tiny_model):
    recipe = launcher.recipe(f"""\
job_name: theirs
pipeline:
  task_0:
    script: common/eagle3/train_eagle.sh
    args:
      - model.model_name_or_path={tiny_model}
      - data.offline_data_path={made}
      - training.output_dir=/scratchspace/eagle3
      - {LAYER_IDS}=[0,1,2]
""")
    assert launcher.local(recipe, "--dryrun")["findings"] == []
