"""The doctor, on spoilt copies of drafts that were really trained."""

import json
import shutil

import pytest
import torch

from benchmarks.spoilt_drafts import SPOILINGS, copy_of
from common.doctor.answers import Answerer, Text, far_in
from common.doctor.examination import examine
from common.doctor.options import DoctorOptions
from common.doctor.scoring import AcceptedCounts, is_lower
from common.drafts.eagle3.options import LAYERS
from tests.support.mtp import change_tensors, save_quiet_target
from tests.support.tiny import TEMPLATE

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("trained")]

# benchmarks/spoilt_drafts.py has more, for which a draft must have learnt from a real model.
IN_THE_FILES = ["fc-norm", "d2t-as-ids", "d2t-zeroed", "d2t-missing", "nan", "tensor-missing"]
IN_THE_FILES += ["other-vocabulary", "short-reach"]
IN_THE_TRIALS = ["layers-one-later", "layers-reversed", "other-embedding", "head-shuffled"]


def examined(trained, draft, **options):
    given = {"model": str(trained.model), "data": str(trained.prompts), "max_tokens": 24}
    given |= {"prompts": 6}
    return examine(DoctorOptions(**given | options, draft=str(draft)), lambda _: None)


def causes(examination):
    return [each.cause for each in examination.found if not each.is_note]


@pytest.mark.parametrize("algorithm", ["eagle3", "dspark", "dflash2"])
def test_it_finds_nothing_in_a_sound_draft(trained, algorithm):
    result = examined(trained, trained.draft(algorithm))
    assert (causes(result), result.algorithm, result.prompts) == ([], algorithm, 6)
    assert min(result.acceptance_length, result.in_training) > 1.2


@pytest.mark.parametrize("name", IN_THE_FILES + IN_THE_TRIALS)
def test_it_names_the_one_cause_of_a_spoilt_copy(trained, tmp_path, name):
    copy = copy_of(trained.draft("eagle3"))
    SPOILINGS[name].spoil(copy)
    result = examined(trained, copy.write(tmp_path / "copy"), files_only=name in IN_THE_FILES)
    assert causes(result) == [SPOILINGS[name].cause]


def test_it_finds_two_faults_and_its_fixes_restore_the_config(trained, tmp_path):
    sound = trained.draft("eagle3")
    copy = copy_of(sound)
    copy.shift_layers(1)
    copy.add_embedding()
    result = examined(trained, copy.write(tmp_path / "copy"))
    found = {each.cause: each for each in result.found if not each.is_note}
    assert found.keys() == {"layers", "embedding"}
    assert f'"{LAYERS}": {copy_of(sound).config[LAYERS]}' in found["layers"].fix
    best = max(each.acceptance_after for each in found.values())
    assert result.acceptance_length < best == examined(trained, sound).acceptance_length


def test_it_names_the_target_that_a_draft_was_trained_for(trained, tmp_path):
    def tuned(tensors):
        return {k: w.flip(0) if k.endswith("o_proj.weight") else w for k, w in tensors.items()}

    other = shutil.copytree(trained.model, tmp_path / "tuned")
    change_tensors(other / "model.safetensors", tuned)
    ours = trained.draft("eagle3")
    assert causes(examined(trained, ours, model=str(other), files_only=True)) == ["target"]
    anyones = copy_of(ours).write(tmp_path / "copy")
    for draft, named in ((ours, None), (anyones, str(trained.model))):
        result = examined(trained, draft, model=str(other), trained_for=named)
        [found] = [each for each in result.found if each.cause == "target"]
        assert str(trained.model) in found.text
        assert found.acceptance_after > found.acceptance_before


@pytest.mark.parametrize("cause", ["template", "thinking"])
def test_it_names_the_rendering_that_a_draft_was_trained_on(trained, tmp_path, monkeypatch, cause):
    def thinking_if_asked(self, chat, questions):
        """A random target answers alike after any template. A real one writes other text."""
        texts = answer(self, chat, questions)
        if "<think>" in chat.text_of(questions[0], True):
            for text in texts:
                start = len(text.prompt)
                text.ids[start:] = torch.randint(2, 256, (len(text.ids) - start,)).tolist()
        return texts

    answer = Answerer.answer
    monkeypatch.setattr(Answerer, "answer", thinking_if_asked)
    template, arguments = TEMPLATE + "<think>", {}
    if cause == "thinking":
        template = template.replace("<think>", "{% if thinking %}<think>") + "{% endif %}"
        arguments = {"thinking": True}
    (tmp_path / "own.jinja").write_text(template)
    served = {"chat_template": str(tmp_path / "own.jinja"), "chat_template_kwargs": arguments}
    result = examined(trained, trained.draft("eagle3"), **served)
    [found] = [each for each in result.found if each.cause in ("template", "thinking")]
    assert found.cause == cause
    assert ('"thinking": false' in found.fix) == (cause == "thinking")


def test_a_key_that_only_the_other_engine_ignores_is_a_note(trained, tmp_path):
    copy = copy_of(trained.draft("eagle3"))
    copy.config["eagle_config"][LAYERS] = [0, 1, 2]
    draft = copy.write(tmp_path / "copy")
    assert causes(examined(trained, draft, files_only=True)) == []
    assert causes(examined(trained, draft, files_only=True, engine="sglang")) == ["ignored-key"]


def test_an_export_with_changed_weights_is_still_examined(trained, tmp_path):
    draft = shutil.copytree(trained.draft("eagle3"), tmp_path / "copy")
    zeroed = {"d2t": torch.zeros(256, dtype=torch.int64)}
    change_tensors(draft / "model.safetensors", lambda tensors: tensors | zeroed)
    assert causes(examined(trained, draft)) == ["changed-file", "d2t"]


def test_a_head_that_has_learnt_nothing_is_called_unexplained(trained, tmp_path):
    model = save_quiet_target(tmp_path / "model", "glm")
    assert causes(examined(trained, model, model=str(model))) == ["unexplained"]


def test_only_a_steady_and_sizeable_gain_counts():
    now = [1.0, 2.0, 3.0, 4.0]
    assert is_lower([0.9, 1.9, 2.89, 3.9], now)
    assert not is_lower([0.999, 1.999, 2.999, 3.999], now)
    assert not is_lower([1.0, 2.0, 3.0, 2.0], now)
    assert not is_lower([float("nan")] * 4, now)
    usual = AcceptedCounts([10, 11, 9, 10], [20] * 4)
    assert AcceptedCounts([20, 21, 19, 20], [20] * 4).is_far_above(usual)
    assert not AcceptedCounts([10, 10, 10, 50], [20] * 4).is_far_above(usual)


def test_answers_move_to_a_long_or_a_short_context_unchanged():
    text = Text([*range(1000), 7, 8], [False] * 1000 + [True] * 2)
    for moved, length in ((text.shortened(), 514), (far_in([text], 3000), 3000)):
        answer = [token for token, own in zip(moved.ids, moved.is_answer, strict=True) if own]
        assert (answer, len(moved.ids), moved.ids[-3]) == ([7, 8], length, 999)


def test_the_command_prints_the_cause_and_its_fix_and_fails(trained, launcher, tmp_path):
    copy = copy_of(trained.draft("eagle3"))
    copy.shift_layers(-1)
    asked = ["doctor", trained.model, copy.write(tmp_path / "a copy"), "--data", trained.prompts]
    process = launcher.start(*asked, "--max-tokens", 24, "--prompts", 6, "--json")
    out, said = process.communicate()
    assert process.returncode == 1, said
    assert [each["cause"] for each in json.loads(out)["found"] if not each["is_note"]] == ["layers"]
    assert "cause [layers]" in said
    assert "Fix: Set" in said


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ([], "name a model and a draft"),
        (["nowhere"], "neither a folder nor a Hub id"),
        (["."], "holds no draft"),
        (["org/draft", "--prompts", "2"], "--prompts"),
        (["org/draft", "--chat-template-kwargs", "{thinking}"], "is no JSON"),
    ],
)
def test_a_mistaken_command_is_refused_before_torch_loads(tiny_model, launcher, words, said):
    assert said in launcher.text("doctor", tiny_model, *words, expect=2)
