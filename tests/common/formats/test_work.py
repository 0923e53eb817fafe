"""A job compares its work with that in its folder."""

import shutil
from typing import Annotated

import pytest
from safetensors.torch import load_file, save_file

from common.errors import StepError
from common.formats.fingerprints import checkpoint_fingerprint
from common.formats.manifest import Manifest, claim, read_manifest
from common.options.declaration import Content, Options
from tests.support.commands import DUMP, TRAIN, run_step


class Later(Options):
    old: Annotated[int, Content()] = 1
    added: Annotated[tuple[int, ...], Content()] = (7,)


def test_an_option_that_a_folder_lacks_had_its_default(tmp_path):
    made = claim(tmp_path, Manifest("training", {"old": 2}))
    assert claim(tmp_path, Manifest("training", Later(old=2).marked(Content)), Later) == made
    with pytest.raises(StepError, match=r"added was \[7\] and is now \[8\]"):
        claim(tmp_path, Manifest("training", Later(old=2, added=(8,)).marked(Content)), Later)


def test_states_of_weights_that_were_tuned_since_are_refused(tmp_path, tiny_model, dumped):
    """The head stays as it was, so the probes cannot tell."""
    model = shutil.copytree(tiny_model, tmp_path / "model")
    dump = ["--input-data", dumped / "data", "--output-dir", tmp_path / "states"]
    train = [f"data.offline_data_path={tmp_path / 'states'}", "training.max_steps=1"]
    train += [f"training.output_dir={tmp_path / 'a'}", f"training.export_dir={tmp_path / 'b'}"]
    run_step(DUMP, "--model", model, *dump)
    run_step(TRAIN, *train)
    recorded = read_manifest(tmp_path / "b", "draft").fingerprints
    assert recorded == {"model": checkpoint_fingerprint(tiny_model)}

    tensors = {k: v.clone() for k, v in load_file(model / "model.safetensors").items()}
    tensors["model.layers.1.self_attn.v_proj.weight"] *= 1.01
    save_file(tensors, model / "model.safetensors", {"format": "pt"})
    with pytest.raises(StepError, match="have changed since they made the states"):
        run_step(TRAIN, *train)
    with pytest.raises(StepError, match=f"the content of {model} has changed"):
        run_step(DUMP, "--model", model, *dump)
    # The old weights, at another path, are the same model.
    run_step(DUMP, "--model", tiny_model, *dump)
