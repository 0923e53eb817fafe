"""Faults that raise no error by themselves. Each is planted, and must fail its own stage."""

import dataclasses
import json
import re

import pytest
import torch
from safetensors.torch import load_file, save_file

from common.drafts import config as draft_config
from common.drafts.chain.unroll import Anchors
from common.drafts.eagle3 import draft as eagle3
from common.engines.hf.engine import HfEngine
from common.engines.table import ENGINES
from common.errors import StepError
from common.formats.conversations import Conversation
from common.targets import teacher
from common.targets.twin.build import build_twin
from tests.support.commands import DUMP, QUERY, TRAIN, run_step
from tests.support.tiny import save_tiny_model, write_prompts

YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 4.0,
    "original_max_position_embeddings": 128,
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("yarn"), rope_parameters=YARN)


def first_failure(folder, model, stages=("query", "dump", "train")):
    prompts = write_prompts(folder / "p.jsonl", 6)
    outputs = [f"training.{name}_dir={folder / name}" for name in ("output", "export")]
    small = ["training.max_steps=2", "eagle.draft_vocab_size=64"]
    commands = {
        "query": [
            QUERY,
            "--model",
            model,
            "--",
            "--data",
            prompts,
            "--save",
            folder / "data",
            "--max-tokens",
            8,
        ],
        "dump": [
            DUMP,
            "--model",
            model,
            "--input-data",
            folder / "data",
            "--output-dir",
            folder / "states",
        ],
        "train": [TRAIN, f"data.offline_data_path={folder / 'states'}", *outputs, *small],
    }
    for stage in stages:
        try:
            run_step(*commands[stage])
        except StepError as error:
            assert not (folder / "export").exists()
            return f"{stage}: {error}"
    return None


def in_states(change):
    def plant(patch):
        extract = HfEngine.extract

        def changed(engine, samples, layers, tokens, media):
            return ((n, change(s)) for n, s in extract(engine, samples, [0, *layers, 4], tokens))

        patch.setattr(HfEngine, "extract", changed)

    return plant


def in_export(tensors=lambda found: found, config=lambda found: found):
    def plant(patch):
        write = eagle3.write_draft

        def changed(folder, *arguments):
            write(folder, *arguments)
            found = {k: v.clone() for k, v in load_file(folder / "model.safetensors").items()}
            save_file(tensors(found), folder / "model.safetensors")
            path = folder / "config.json"
            path.write_text(json.dumps(config(json.loads(path.read_text()))))

        patch.setattr(eagle3, "write_draft", changed)

    return plant


def in_tokens(change):
    def plant(patch):
        add_turn = Conversation.add_turn

        def changed(conversation, prompt, answer, asked):
            add_turn(conversation, prompt, answer, asked)
            change(conversation.samples[-1], len(prompt))

        patch.setattr(Conversation, "add_turn", changed)

    return plant


def default_rope_base(patch):
    suited = draft_config.draft_geometry
    patch.setattr(
        draft_config,
        "draft_geometry",
        lambda t: dataclasses.replace(suited(t), rope=YARN | {"rope_theta": 1e4}),
    )


def mask_left_unshifted(patch):
    of = Anchors.of

    def unshifted(batch, depths):
        return of(
            type(batch)(batch.tensors, batch.lengths, batch.loss_mask.roll(1), batch.extras), depths
        )

    patch.setattr(Anchors, "of", unshifted)


FAULTS = {
    "all-zero states": (in_states(lambda s: s | {"layer_2": s["layer_2"] * 0}), "dump: .*all zero"),
    "final norm skipped": (
        in_states(lambda s: s | {"final": s["layer_4"]}),
        "dump: .*final norm was skipped",
    ),
    "vocabulary map lost": (
        in_export(lambda t: t | {"d2t": t["d2t"] * 0}),
        "train: .*vocabulary map",
    ),
    "layers off by one in the dump": (
        in_states(lambda s: s | {f"layer_{n}": s[f"layer_{n + 1}"] for n in (1, 2, 3)}),
        "dump: .*input of layer 1 are those of layer 2",
    ),
    "layers off by one in the export": (
        in_export(config=lambda c: c | {"eagle_aux_hidden_state_layer_ids": [0, 1, 2]}),
        "train: .*layer ids",
    ),
    "cached prefix left out": (
        in_states(lambda s: {k: v[4:] for k, v in s.items()}),
        "dump: .*one row per token",
    ),
    "rope scaling lost": (
        in_export(
            config=lambda c: c | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}
        ),
        "train: .*rope frequencies",
    ),
    "rope base defaulted": (default_rope_base, "train: .*rope base would be 10000"),
    "random embeddings": (
        in_export(lambda t: t | {"embed_tokens.weight": torch.randn(272, 64)}),
        "train: .*embeddings",
    ),
    "a weight swapped": (
        in_export(lambda t: t | {"fc.weight": t["fc.weight"].flip(0)}),
        "train: .*logits at a late position",
    ),
    "template applied again": (
        in_tokens(lambda s, start: s.input_ids.insert(start, 7)),
        "query: .*token ids are not those",
    ),
    "thinking left out of the mask": (
        in_tokens(lambda s, start: s.loss_mask.__setitem__(start, 0)),
        "query: .*loss mask",
    ),
    "mask not shifted": (mask_left_unshifted, "train: .*mask is not shifted"),
}


def test_with_nothing_planted_nothing_fails(tmp_path, model):
    assert first_failure(tmp_path, model) is None


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_fails_the_stage_that_caused_it(tmp_path, model, monkeypatch, fault):
    plant, message = FAULTS[fault]
    plant(monkeypatch)
    assert re.match(message, first_failure(tmp_path, model) or "nothing failed")


def test_states_from_before_the_norm_train_alike_and_a_wrong_kind_of_norm_fails(
    tmp_path, monkeypatch
):
    build_twin(model := tmp_path / "twin", None, "qwen3_5")
    after, before = tmp_path / "after", tmp_path / "before"
    after.mkdir(), before.mkdir()
    assert first_failure(after, model) is None
    # As vLLM gives them: the input of the final norm, and a manifest that says so.
    extract = HfEngine.extract
    with monkeypatch.context() as patch:
        patch.setattr(
            HfEngine,
            "extract",
            lambda e, samples, layers, n, _: (
                (i, s | {"final": s["layer_5"]}) for i, s in extract(e, samples, [*layers, 5], n)
            ),
        )
        patch.setitem(ENGINES, "hf", dataclasses.replace(ENGINES["hf"], final_state="before_norm"))
        assert first_failure(before, model, ["query", "dump"]) is None
    with monkeypatch.context() as patch:
        patch.setattr(teacher, "NORM_KINDS", ("rms",))
        assert "kind of final norm" in first_failure(before, model, ["train"])
    assert first_failure(before, model, ["train"]) is None
    losses = [
        json.loads((f / "output/metrics.jsonl").read_text().splitlines()[0])["loss"]
        for f in (after, before)
    ]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)
