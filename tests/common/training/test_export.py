import json
import shutil

import pytest

from common.drafts.eagle3 import draft as eagle3
from common.engines.hf.engine import HfEngine
from common.engines.protocol import Request, Sampling, Speculation
from common.errors import StepError
from common.formats.held_out import acceptance_length, read_held_out
from common.targets.target import Target
from common.targets.weights import TargetWeights
from tests.support.tiny import END


def test_the_held_out_figures_are_those_of_real_decoding(train, tmp_path, tiny_model):
    train("training.max_steps=60", "data.held_out_share=0.4")
    export, target = tmp_path / "a/export", Target(str(tiny_model))
    facts = json.loads((export / "manifest.json").read_text())["facts"]
    samples = read_held_out(export / facts["held_out_file"])
    assert len(samples) == 8
    draft = eagle3.load(export, TargetWeights.load(target, ("embedding", "head")))
    engine, requests = HfEngine(target.load_model()), [Request(s.prompt, 24) for s in samples]
    decoded = {}
    for length in (1, 3, 5):
        speculation = Speculation("eagle3", length, draft.proposer)
        answers = engine.generate(requests, Sampling(frozenset([END])), 8, speculation)
        assert [len(answer.tokens) for answer in answers] == [s.answer_tokens for s in samples]
        gains = [gain for answer in answers for gain in answer.gains]
        decoded[length] = sum(gains) / len(gains)
        assert acceptance_length(samples, length) == pytest.approx(decoded[length])
    assert 1.1 < decoded[1] < decoded[3] == pytest.approx(facts["held_out"]["acceptance_length"])
    right, steps = sum(sum(s.right) for s in samples), sum(s.reached[0] for s in samples)
    assert 1 + right / steps == pytest.approx(decoded[3])
    assert not list(export.rglob("held_out*"))


@pytest.mark.parametrize(
    ("text", "message"), [('{"version": 3}', "version 3"), ('{"version": 1, "sam', "damaged")]
)
def test_a_held_out_file_that_cannot_be_read_is_named(tmp_path, text, message):
    (tmp_path / "held_out.json").write_text(text)
    with pytest.raises(StepError, match=rf"held_out\.json.*{message}"):
        read_held_out(tmp_path / "held_out.json")


def test_every_form_states_the_layers_as_its_reader_counts_them(train, tmp_path, tiny_model):
    train("training.max_steps=1")
    export, key = tmp_path / "a/export", "eagle_aux_hidden_state_layer_ids"
    native = json.loads((export / "config.json").read_text())
    assert (native[key], native["eagle_config"][key]) == ([1, 2, 3], [0, 1, 2])

    weights = export / "model.safetensors"
    assert weights.samefile(export / "speculators/model.safetensors")
    stored = weights.read_bytes()
    copy = shutil.copytree(export / "speculators", tmp_path / "copy", symlinks=True)
    shutil.rmtree(export)
    assert (copy / "model.safetensors").read_bytes() == stored
    config = json.loads((copy / "config.json").read_text())
    assert (config[key], config["norm_before_residual"]) == ([1, 2, 3], False)
    assert config["speculators_config"]["verifier"]["name_or_path"] == str(tiny_model)
