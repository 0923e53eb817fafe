"""`import draftline`, as a training program uses it."""

import copy
import os
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import draftline
from common.drafts.protocol import module_of
from common.drafts.table import ALGORITHMS
from common.engines.hf.engine import HfEngine
from common.engines.protocol import Request, Sampling, Speculation
from common.targets.target import Target
from common.targets.weights import TargetWeights
from tests.support.commands import ROOT
from tests.support.mtp import save_target
from tests.support.tiny import save_tiny_model, tiny_network

KINDS = [("llama", "eagle3"), ("llama", "dflash"), ("dense", "mtp"), ("gemma", "mtp")]
KINDS += [("llama", "dspark"), ("llama", "dflash2"), ("glm", "mtp")]


def load(folder, kind):
    unusual = {"tie_word_embeddings": True, "attention_dropout": 0.2}
    save_tiny_model(folder, **unusual) if kind == "llama" else save_target(folder, kind, **unusual)
    return AutoModelForCausalLM.from_pretrained(folder)


def rows():
    ids = torch.randint(2, 272, (3, 14))
    real = torch.arange(14) < torch.tensor([[14], [9], [2]])
    return ids, real & (torch.arange(14) > 3), real


def run(target, ids, mask, real):
    labels = ids.masked_fill(~mask, -100)
    return target(ids, attention_mask=real, labels=labels, output_hidden_states=True)


@pytest.mark.parametrize(("kind", "algorithm"), KINDS)
def test_the_targets_gradients_are_bit_for_bit_the_same_with_the_drafts_loss(
    tmp_path, kind, algorithm
):
    def gradients(target, with_draft):
        torch.manual_seed(0)
        options = {"dflash_num_anchors": 2} if ALGORITHMS[algorithm].drafts_blocks else {}
        draft = draftline.Companion(target, algorithm, options=options) if with_draft else None
        optimizer = torch.optim.SGD(target.train().parameters(), lr=0.1)
        for _ in range(3):
            optimizer.zero_grad()
            output = run(target, *(batch := rows()))
            (output.loss + 0.5 * draft(output, *batch) if draft else output.loss).backward()
            optimizer.step()
        if draft:
            # What a successor of DFlash adds starts at zero, and so passes no gradient back yet.
            later = ("markov_w1", "codebook")
            weights = [
                w for name, w in draft.named_parameters() if not any(n in name for n in later)
            ]
            assert all(weight.grad.any() for weight in weights)
        return [weight.grad for weight in target.parameters()]

    target = load(tmp_path, kind)
    alone, along = gradients(copy.deepcopy(target), False), gradients(target, True)
    torch.testing.assert_close(along, alone, atol=0, rtol=0)


@pytest.mark.parametrize(("kind", "algorithm"), KINDS)
def test_it_follows_the_target_and_its_export_is_accepted_as_it_reported(tmp_path, kind, algorithm):
    target = load(tmp_path / "first", kind)
    one_layer = {"dflash_architecture_config": {"num_hidden_layers": 1}}
    small = {
        "dflash": one_layer | {"dflash_block_size": 4},
        "dspark": one_layer | {"dflash_block_size": 3, "markov_rank": 16},
        "dflash2": one_layer | {"dflash_block_size": 4, "selector_rank": 16},
        "eagle3": {"draft_vocab_size": 260},
        "mtp": {},
    }
    draft = draftline.Companion(
        target, algorithm, token_counts=torch.ones(272), options=small[algorithm]
    )
    for weight in target.parameters():
        weight.data = weight.data + torch.randn_like(weight) / 5
    target.save_pretrained(tmp_path / "later")
    engine, request, greedy = HfEngine(target), [Request([5, 6, 7], 20)], Sampling(frozenset())
    ids = torch.tensor([[5, 6, 7, *engine.generate(request, greedy, 1)[0].tokens]])
    seen = (target(ids, output_hidden_states=True), ids, torch.arange(23)[None] > 2)
    optimizer, reported = torch.optim.Adam(draft.parameters(), lr=3e-3), []
    for _ in range(31):
        draft(*seen).backward()
        reported.append(draft.acceptance.length)
        optimizer.step(), optimizer.zero_grad()
    assert reported[0] == reported[9] < reported[30]

    draft.export(tmp_path / "export", torch.float32, checkpoint=tmp_path / "later")
    [file] = (tmp_path / "export").glob("model-mtp.*" if kind in ("dense", "glm") else "model.*")
    torch.testing.assert_close(load_file(file), draft.weights(torch.float32))
    entry = ALGORITHMS[algorithm]
    weights = TargetWeights.load(Target(str(tmp_path / "later")), entry.target_weights)
    proposer = module_of(entry).load(tmp_path / "export", weights).proposer
    gains = engine.generate(request, greedy, 1, Speculation(algorithm, 3, proposer))[0].gains
    assert sum(gains) / len(gains) == pytest.approx(draft.measure(*seen).length)
    again = draftline.Companion(target, algorithm, start_from=tmp_path / "export")
    assert again.measure(*seen) == draft.measure(*seen)
    with pytest.raises(draftline.Error, match="already holds files"):
        draft.export(tmp_path / "export")


def test_padding_on_either_side_and_packing_give_the_same_loss():
    target = tiny_network()
    draft, (ids, mask, real) = draftline.Companion(target), rows()
    states = run(target, ids, mask, real).hidden_states
    expected = draft(states, ids, mask, real)

    def shifted(x):
        return torch.stack([row.roll(int((~r).sum()), 0) for row, r in zip(x, real, strict=True)])

    left = draft([*map(shifted, states)], *map(shifted, (ids, mask, real)))
    positions = (real.cumsum(1) - 1)[real][None]
    packed = draft(
        [x[real][None] for x in states], ids[real][None], mask[real][None], None, positions
    )
    assert left == packed == expected
    assert draft(states, ids, mask & False, real) == 0
    half = draft(run(target.bfloat16(), ids, mask, real), ids, mask, real)
    assert half.item() == pytest.approx(expected.item(), rel=0.05)
    with pytest.raises(draftline.Error, match="output_hidden_states=True"):
        draft(target(ids), ids, mask)
    with pytest.raises(draftline.Error, match="unshifted"):
        draft(states, ids, mask[:, 1:])


def test_a_start_that_needs_data_is_refused_and_not_ignored():
    with pytest.raises(draftline.Error, match="start_from"):
        draftline.Companion(tiny_network(), options={"eagle_attention_init": "copy"})


def test_it_imports_in_a_program_that_has_its_own_common(tmp_path):
    (tmp_path / "common").mkdir()
    (tmp_path / "common/__init__.py").write_text("MINE = 1")
    program = "import common, draftline; print(common.MINE, draftline.Companion.__module__)"
    said = subprocess.check_output(
        [sys.executable, "-c", program], cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(ROOT)}
    )
    assert said.split() == [b"1", b"draftline.common.companion.companion"]
