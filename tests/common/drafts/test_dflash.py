import math
from itertools import combinations

import pytest
import torch
from torch.nn import functional

from common.drafts.dflash import draft as dflash
from common.drafts.dflash.blocks import Blocks, run_blocks
from common.drafts.dflash.options import DflashOptions, default_layers
from common.errors import StepError
from common.samples.batch import Batch
from common.speculation import Verified
from tests.common.drafts.test_eagle3 import LAYERS, VOCAB, exported, make_sample, make_target

DRAFTED = 3
MASKS = [[0] * 4 + [1] * 8, [1, 1], [1, 1, 1, 1, 0, 0, 0, 0, 0, 1, 1, 0]]


def make_draft(target=None, counts=None, **options):
    options = {"dflash_block_size": DRAFTED + 1, "draft_vocab_size": 100} | options
    settings = DflashOptions(dflash_architecture_config={"num_hidden_layers": 2}, **options)
    counts = torch.randperm(VOCAB) if counts is None else counts
    draft = dflash.create(settings, target or make_target(), LAYERS, counts)
    for name, weight in draft.named_parameters():
        weight.data = weight.data + torch.rand_like(weight) if "norm" in name else weight.data * 3
    return draft


def served_logits(weights, config, target, sample, anchor):
    """What vLLM computes from the exported files, for one block."""
    size, own = config["head_dim"], config["dflash_config"]
    speeds = config["rope_parameters"]["rope_theta"] ** (-torch.arange(size // 2) / (size // 2))

    def linear(name, x):
        return x @ weights[f"{name}.weight"].T

    def norm(name, x):
        return functional.rms_norm(x, x.shape[-1:], weights[f"{name}.weight"], 1e-6)

    def heads(name, x, first=None):
        x = linear(f"{name}_proj", x).view(len(x), -1, size).transpose(0, 1)
        if first is None:
            return x
        angles = torch.arange(first, first + x.shape[1])[:, None] * speeds
        pairs = torch.complex(*norm(f"{name}_norm", x).chunk(2, -1)) * (1j * angles).exp()
        return torch.cat([pairs.real, pairs.imag], -1)

    states = [sample.tensors[f"layer_{i + 1}"][:anchor] for i in own["target_layer_ids"]]
    context = norm("hidden_norm", linear("fc", torch.cat(states, -1)))
    tokens = [sample.tensors["input_ids"][anchor], *[own["mask_token_id"]] * DRAFTED]
    hidden = target.tensors["embedding"][torch.tensor(tokens)]
    for layer in (f"layers.{n}" for n in range(config["num_hidden_layers"])):
        block, attention = norm(f"{layer}.input_layernorm", hidden), f"{layer}.self_attn"
        seen = torch.cat([context, block])
        keys, values = heads(f"{attention}.k", seen, 0), heads(f"{attention}.v", seen)
        keys, values = (x.repeat_interleave(2, 0) for x in (keys, values))
        shares = (heads(f"{attention}.q", block, anchor) @ keys.mT / size**0.5).softmax(-1)
        hidden = hidden + linear(
            f"{attention}.o_proj", (shares @ values).transpose(0, 1).flatten(1)
        )
        x, mlp = norm(f"{layer}.post_attention_layernorm", hidden), f"{layer}.mlp"
        gated = functional.silu(linear(f"{mlp}.gate_proj", x)) * linear(f"{mlp}.up_proj", x)
        hidden = hidden + linear(f"{mlp}.down_proj", gated)
    return norm("norm", hidden[1:]) @ weights.get("lm_head.weight", target.tensors["head"]).T


def slow_loss(weights, config, target, sample):
    kept = weights.get("t2d", torch.ones(VOCAB, dtype=torch.bool))
    mask, total = [*sample.tensors["loss_mask"].tolist(), False], 0
    decay = [math.exp(-ahead / 2) for ahead in range(DRAFTED)]
    for anchor in (at for at in range(1, len(mask)) if mask[at]):
        logits = served_logits(weights, config, target, sample, anchor)
        for ahead in range(min(DRAFTED, mask.index(False, anchor) - anchor - 1)):
            teacher = target.tensors["head"][kept] @ sample.tensors["final"][anchor + ahead]
            loss = functional.kl_div(
                logits[ahead].log_softmax(0), teacher.softmax(0), reduction="sum"
            )
            total += decay[ahead] / sum(decay) * loss
    return total


@pytest.mark.parametrize("vocabulary", [100, None])
def test_loss_and_gradients_are_those_of_a_slow_reference(tmp_path, vocabulary):
    target = make_target()
    draft = make_draft(target, dflash_loss_decay_factor=2, draft_vocab_size=vocabulary)
    weights, config = exported(draft, tmp_path)
    assert ("lm_head.weight" in weights) == bool(vocabulary)
    trained = {k: w.requires_grad_() for k, w in weights.items() if w.is_floating_point()}
    samples = list(map(make_sample, MASKS))
    expected = sum(slow_loss(weights, config, target, sample) for sample in samples)
    found = draft.loss(Batch.of(samples))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=0)
    expected.backward(), found.backward()
    assert set(trained) == set(dict(draft.model.named_parameters()))
    for name, weight in draft.model.named_parameters():
        assert (weight.grad - trained[name].grad).norm() < 1e-3 * weight.grad.norm(), name


def test_no_block_sees_context_at_or_past_its_anchor_nor_another_sample():
    model, batch = make_draft().model, Batch.of(list(map(make_sample, MASKS)))
    blocks, starts = Blocks.of(batch, DRAFTED), torch.arange(26) - batch.positions()
    states = [batch.tensors[name].requires_grad_() for name in model.reads]
    outputs = run_blocks(model, batch, blocks)
    assert blocks.anchors.tolist() == [*range(4, 11), 15, 16, 23]
    for number, anchor in enumerate(blocks.anchors.tolist()):
        for gradient in torch.autograd.grad(outputs[:, number].sum(), states, retain_graph=True):
            assert gradient.any(1).nonzero().flatten().tolist() == [*range(starts[anchor], anchor)]
    for row in range(26):
        changed = Batch(dict(batch.tensors), batch.lengths, batch.loss_mask, [])
        changed.tensors["input_ids"] = batch.tensors["input_ids"].clone()
        changed.tensors["input_ids"][row] ^= 1
        moved = (run_blocks(model, changed, blocks) != outputs).any(2).any(0)
        assert blocks.anchors[moved].tolist() == [row] * (row in blocks.anchors)


def test_training_computes_what_drafting_with_a_cache_computes():
    draft, sample = make_draft(), make_sample(MASKS[0])
    batch, tensors, proposer = Batch.of([sample]), sample.tensors, draft.proposer()
    trained, done = run_blocks(draft.model, batch, Blocks.of(batch, DRAFTED)), 0
    for anchor in (4, 5, 8):
        verified = Verified(
            {name: tensors[name][None, done:anchor] for name in draft.reads},
            tensors["input_ids"][None, done + 1 : anchor + 1],
            torch.arange(done, anchor)[None],
            torch.ones(1, anchor, dtype=torch.bool),
            torch.tensor([anchor - done - 1]),
            [],
        )
        drafted, done = proposer.hidden(verified, DRAFTED)[0], anchor
        torch.testing.assert_close(drafted, trained[:, anchor - 4], atol=1e-4, rtol=1e-4)


def test_sampled_anchors_vary_and_give_the_loss_of_all_on_average():
    batch = Batch.of([make_sample([0] * 3 + [1] * 5), make_sample([0, 1, 1])])
    drawn = {tuple(Blocks.of(batch, DRAFTED, 2).anchors.tolist()) for _ in range(100)}
    assert drawn == {(*pair, 9) for pair in combinations(range(3, 7), 2)}
    every, few = (make_draft(counts=torch.arange(VOCAB), dflash_num_anchors=n) for n in (99, 2))
    losses = {few.loss(batch).item() for _ in range(100)}
    assert len(losses) == len(drawn)
    assert sum(losses) / len(losses) == pytest.approx(every.loss(batch).item(), rel=1e-5)


def test_the_loss_runs_in_bf16_and_never_reads_a_value_back_from_the_device():
    draft, batch = make_draft(), Batch.of(list(map(make_sample, MASKS)))
    exact = draft.loss(batch).item()
    with torch.autocast("cpu", torch.bfloat16):
        half = draft.loss(batch)
    half.backward()
    assert half.item() == pytest.approx(exact, rel=0.02)
    draft.zero_grad()
    draft.to("meta").loss(batch.to(torch.device("meta"))).backward()
    assert all(weight.grad is not None for weight in draft.parameters())


def test_a_batch_with_no_block_gives_zero_gradients_to_every_weight():
    draft = make_draft()
    draft.loss(Batch.of([make_sample([0, 1])])).backward()
    assert not any(weight.grad.any() for weight in draft.parameters())


def test_the_mask_token_is_unused_is_no_placeholder_and_has_an_embedding():
    target, counts = make_target(), torch.ones(VOCAB, dtype=torch.int64)
    counts[[5, 40, 200]], counts[250], target.tensors["embedding"][200] = 0, -1, 0
    assert make_draft(target, counts).model.config.mask_token_id == 40
    with pytest.raises(StepError, match="mask_token_id is 272"):
        make_draft(dflash_mask_token_id=VOCAB)


def test_default_layers_are_those_of_published_drafts_and_exist_in_shallow_models():
    assert [layer - 1 for layer in default_layers(36)] == [1, 9, 17, 25, 33]
    assert all(0 < min(default_layers(n)) <= max(default_layers(n)) <= n for n in range(1, 12))
