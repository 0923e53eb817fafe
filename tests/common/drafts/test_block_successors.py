"""DSpark and DFlash 2: against vLLM's own classes, slow references, and drafting with a cache."""

import os
import subprocess

import pytest
import torch
from torch.nn import functional

from common.drafts.dflash import draft as dflash
from common.drafts.dflash.blocks import Blocks, run_blocks
from common.drafts.protocol import module_of
from common.drafts.table import ALGORITHMS
from common.samples.batch import Batch
from common.speculation import Verified
from tests.common.drafts import test_dflash
from tests.common.drafts.test_eagle3 import LAYERS, VOCAB, exported, make_sample, make_target
from tests.support.commands import ROOT
from tests.support.tiny import save_tiny_model
from tests.support.vllm import ON_A_CPU

MASKS, ANCHOR = test_dflash.MASKS, 6
SMALL = {"dspark": {"markov_rank": 8}, "dflash2": {"selector_rank": 8, "selector_top_k": 5}}
KINDS = {
    "dspark": ("dspark", {"dflash_block_size": 3}),
    "dspark-idle": ("dspark", {"dflash_block_size": 4, "sample_from_anchor": False}),
    "dspark-reduced": ("dspark", {"dflash_block_size": 3, "draft_vocab_size": 128}),
    "dflash2": ("dflash2", {"dflash_block_size": 4}),
    "dflash2-wide": ("dflash2", {"dflash_block_size": 4, "conv_kernel_size": 3}),
}


def make_draft(kind, target=None, window=None, **more):
    """Every weight is random, also those that start at zero."""
    name, options = KINDS[kind]
    geometry = {"num_hidden_layers": 2}
    algorithm, options = ALGORITHMS[name], SMALL[name] | options | more
    settings = algorithm.options(dflash_architecture_config=geometry, **options)
    counts = torch.arange(VOCAB)
    draft = module_of(algorithm).create(settings, target or make_target(), LAYERS, counts)
    draft.model.reconfigure(sliding_window=window)
    for weight in draft.parameters():
        weight.data += torch.randn_like(weight) / 8
    return draft


def verified_up_to(anchor, sample, draft, done=0):
    return Verified(
        {name: sample.tensors[name][None, done:anchor] for name in draft.reads},
        sample.tensors["input_ids"][None, done + 1 : anchor + 1],
        torch.arange(done, anchor)[None],
        torch.ones(1, anchor, dtype=torch.bool),
        torch.tensor([anchor - done - 1]),
        [],
    )


@pytest.fixture(scope="module")
def in_vllm(vllm, tmp_path_factory):
    """By kind: our draft, a sample, and what vLLM computes for it from the export."""
    folder, target = tmp_path_factory.mktemp("blocks"), make_target()
    model, ours, cases = save_tiny_model(folder / "model", num_hidden_layers=4), {}, {}
    lent = {"embed_tokens.weight": target.tensors["embedding"]}
    for kind, (name, _) in KINDS.items():
        draft, sample = ours[kind] = make_draft(kind, target), make_sample(MASKS[0])
        (folder / kind).mkdir()
        exported(draft, folder / kind)
        cases[kind] = {
            "target": str(model),
            "draft": str(folder / kind),
            "method": ALGORITHMS[name].method,
            "lent": lent | {"lm_head.weight": target.tensors["head"]},
            "states": torch.cat([sample.tensors[each][:ANCHOR] for each in draft.reads], dim=1),
            "previous": sample.tensors["input_ids"][ANCHOR : ANCHOR + 3],
        }
    torch.save(cases, folder / "cases.pt")
    script = ROOT / "tests/support/vllm_block_drafts.py"
    ended = subprocess.run(
        [vllm / "python", "-P", script, folder / "cases.pt", folder / "results.pt"],
        env=os.environ | ON_A_CPU | {"PYTHONPATH": os.environ.get("DRAFTLINE_TEST_MEDIA", "")},
        capture_output=True,
        text=True,
    )
    assert ended.returncode == 0, (ended.stdout + ended.stderr)[-4000:]
    theirs = torch.load(folder / "results.pt")
    return {kind: (*ours[kind], theirs[kind]) for kind in KINDS}


@pytest.mark.vllm
@pytest.mark.xdist_group("vllm-block-drafts")
@pytest.mark.parametrize("kind", KINDS)
@torch.no_grad()
def test_vllms_class_computes_our_logits_from_the_export(in_vllm, kind):
    def agree(ours, name):
        torch.testing.assert_close(ours, theirs[name], atol=2e-4, rtol=1e-4)

    draft, sample, theirs = in_vllm[kind]
    model, verified = draft.model, verified_up_to(ANCHOR, sample, draft)
    previous = sample.tensors["input_ids"][ANCHOR : ANCHOR + 3]
    [hidden] = draft.proposer().hidden(verified, 3)
    if kind.startswith("dspark"):
        assert theirs["class"] == "Qwen3DSparkForCausalLM"
        agree(model.logits(hidden) + model.markov_head(previous), "logits")
        embedded = model.markov_head.markov_w1(previous)
        agree(model.confidence_head(hidden, embedded).sigmoid(), "confidence")
        return
    assert theirs["class"] == "DFlash2Qwen3ForCausalLM"
    logits, tokens = model.candidates(model.logits(hidden))
    agree(logits, "logits"), agree(tokens, "candidates")
    # [slots, candidate before, candidate]. The first slot follows the anchor.
    before = torch.cat([previous[:1, None].expand(1, 5), tokens[:-1]])
    pairs = model.candidate_selector(hidden[:, None], before, tokens[:, None])
    agree(logits[:, None] + pairs, "scores")
    path = [0]
    for scores in theirs["scores"]:
        path.append(int(scores[path[-1]].argmax()))
    assert draft.proposer().propose(verified, 3) == [tokens[range(3), path[1:]].tolist()]


@pytest.mark.parametrize("window", [None, 5])
@pytest.mark.parametrize("kind", KINDS)
@torch.no_grad()
def test_training_computes_what_the_export_drafts_with_a_cache(kind, window, tmp_path, monkeypatch):
    monkeypatch.setattr("common.drafts.config.LEAST_WINDOW", 1)
    target = make_target()
    draft, sample = make_draft(kind, target, window), make_sample(MASKS[0])
    exported(draft, tmp_path)
    loaded = module_of(ALGORITHMS[KINDS[kind][0]]).load(tmp_path, target)
    batch, proposer, done = Batch.of([make_sample([0] * 3), sample]), loaded.proposer(), 0
    trained = run_blocks(draft.model, batch, Blocks.of(batch, 3))
    for anchor in (4, 5, 8):
        [drafted] = proposer.hidden(verified_up_to(anchor, sample, draft, done), 3)
        torch.testing.assert_close(drafted, trained[:, anchor - 4], atol=1e-4, rtol=1e-4)
        done = anchor


def test_a_slot_sees_the_context_within_its_window_and_no_more():
    draft, batch = make_draft("dspark", window=5), Batch.of([make_sample(MASKS[0])])
    state = batch.tensors[draft.reads[0]].requires_grad_()
    blocks = Blocks.of(batch, 3)
    output = run_blocks(draft.model, batch, blocks)[:, blocks.anchors.tolist().index(9)]
    [gradient] = torch.autograd.grad(output[0].square().sum(), state)
    assert gradient.any(1).nonzero().flatten().tolist() == [5, 6, 7, 8]


def slow_loss(draft, target, sample):
    """Block by block, with D-PACE's weights, which are constants."""
    model, ids, total = draft.model, sample.tensors["input_ids"], 0
    mask = [*sample.tensors["loss_mask"].tolist(), False]
    usual = sum(0.75**ahead * ahead for ahead in (1, 2, 3))
    for anchor in (at for at in range(1, len(mask)) if mask[at]):
        count = min(3, mask.index(False, anchor) - anchor - 1)
        hidden = draft.proposer().hidden(verified_up_to(anchor, sample, draft), 3)[0, :count]
        previous, labels = ids[anchor : anchor + count], ids[anchor + 1 : anchor + 1 + count]
        teacher = sample.tensors["final"][anchor : anchor + count] @ target.tensors["head"].T
        logits, wanted = model.logits(hidden), teacher.softmax(-1)
        if hasattr(model, "markov_head"):
            logits = logits + model.markov_head(previous)
            overlap = torch.minimum(logits.softmax(-1), wanted).sum(-1).detach()
            embedded = model.markov_head.markov_w1(previous).detach()
            confidence = model.confidence_head(hidden.detach(), embedded)
            own = functional.binary_cross_entropy_with_logits(confidence, overlap, reduction="none")
        else:
            best, tokens = logits.detach().topk(5)
            scores = best + model.candidate_selector(hidden, previous, tokens)
            own = -(teacher.gather(1, tokens).softmax(-1) * scores.log_softmax(-1)).sum(-1)
        apart = functional.kl_div(logits.log_softmax(-1), wanted, reduction="none").sum(-1)
        reached = (0.5 + 0.5 * logits.softmax(-1)[range(count), labels]).cumprod(0).detach()
        total += sum(reached[at:].sum() * (apart + own)[at] for at in range(count)) / usual
    return total


@pytest.mark.parametrize("kind", ["dspark", "dspark-idle", "dflash2"])
def test_loss_and_gradients_are_those_of_a_slow_reference(kind, monkeypatch):
    monkeypatch.setattr("common.drafts.distillation._CPU_CHUNK", 7)
    target = make_target()
    draft, samples = make_draft(kind, target), list(map(make_sample, MASKS))
    expected = sum(slow_loss(draft, target, sample) for sample in samples)
    found = draft.loss(Batch.of(samples))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=0)
    names, weights = zip(*draft.named_parameters(), strict=True)
    gradients = (torch.autograd.grad(loss, weights) for loss in (found, expected))
    for name, ours, slow in zip(names, *gradients, strict=True):
        assert (ours - slow).norm() < 1e-3 * slow.norm(), name


@pytest.mark.parametrize("kind", ["dspark", "dflash2"])
def test_the_loss_runs_in_bf16_on_no_blocks_and_with_no_value_read_back(kind):
    draft, batch = make_draft(kind), Batch.of(list(map(make_sample, MASKS)))
    draft.loss(Batch.of([make_sample([0, 1])])).backward()
    assert not any(weight.grad.any() for weight in draft.parameters())
    exact = draft.loss(batch).item()
    with torch.autocast("cpu", torch.bfloat16):
        half = draft.loss(batch)
    half.backward()
    assert half.item() == pytest.approx(exact, rel=0.03)
    draft.zero_grad()
    draft.to("meta").loss(batch.to(torch.device("meta"))).backward()
    assert all(weight.grad is not None for weight in draft.parameters())


@pytest.mark.parametrize("name", SMALL)
@torch.no_grad()
def test_a_successor_that_starts_from_dflash_first_drafts_what_that_does(name, tmp_path):
    target, algorithm = make_target(), ALGORITHMS[name]
    exported(test_dflash.make_draft(target, draft_vocab_size=None), tmp_path)
    started = module_of(algorithm).reopen(algorithm.options(**SMALL[name]), target, tmp_path)
    verified = verified_up_to(ANCHOR, make_sample(MASKS[0]), started)
    proposed = dflash.load(tmp_path, target).proposer().propose(verified, 3)
    assert started.proposer().propose(verified, 3) == proposed
