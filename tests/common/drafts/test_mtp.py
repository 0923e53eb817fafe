"""Each kind of MTP, against transformers' own layers."""

import errno
import json
import shutil
from functools import cache

import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional
from transformers import AutoModelForCausalLM, Gemma4AssistantForCausalLM

from common.drafts.chain.unroll import Anchors
from common.drafts.mtp import draft as mtp
from common.drafts.mtp.assistant.centroids import order_tokens
from common.drafts.mtp.native.model import from_stored, to_stored
from common.errors import StepError
from common.samples.batch import Batch
from common.speculation import Verified
from common.targets.mtp import kv_sources
from tests.support.mtp import (
    CENTROIDS,
    WINDOW,
    change_tensors,
    make_draft,
    real_sample,
    save_target,
    weights_of,
)

STEPS = 3
MASKS = [[0] * 4 + [1] * 12, [1], [0, 1], [0, 0, 1, 1, 0, 0, 1, 1, 1, 0]]
DRAFTS = [("dense", {}), ("experts", {}), ("gemma", {}), ("gemma-shared", CENTROIDS)]
DRAFTS += [("deepseek", {}), ("glm", {})]


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    @cache
    def made(kind):
        folder = save_target(tmp_path_factory.mktemp(kind), kind)
        return folder, AutoModelForCausalLM.from_pretrained(folder)

    return made


def export(draft, folder):
    folder.mkdir(exist_ok=True)
    draft.export(folder, draft.state_dict(), torch.float32)
    return folder


def logits_by_step(draft, samples):
    """[steps, anchors, vocabulary], and the anchors' rows."""
    batch = Batch.of(samples)
    anchors = Anchors.of(batch, STEPS)
    steps = [draft.model.logits(hidden) for hidden in draft.unrolled(batch, anchors)]
    return torch.stack(steps), anchors.indices.tolist()


def assistant_logits(assistant, model, sample, output, anchor):
    ids, state = sample.tensors["input_ids"], sample.tensors["final"][None, None, anchor]
    first = {"sliding_attention": max(anchor + 1 - WINDOW, 0), "full_attention": 0}
    shared = {
        kind: tuple(x[:, :, first[kind] : anchor + 1] for x in pair)
        for kind, pair in output.shared_kv_states.items()
    }
    for token in ids[anchor + 1 : anchor + 1 + STEPS]:
        inputs = torch.cat([model.get_input_embeddings()(token[None, None]), state], -1)
        found = assistant(
            inputs_embeds=inputs, position_ids=torch.tensor([[anchor]]), shared_kv_states=shared
        )
        state = found.last_hidden_state
        yield found.logits[0, 0]


@pytest.mark.parametrize(("kind", "geometry"), [*DRAFTS[2:4], ("gemma", CENTROIDS)])
@torch.no_grad()
def test_the_assistants_logits_are_those_of_transformers(target, tmp_path, kind, geometry):
    folder, model = target(kind)
    draft = make_draft(folder, geometry)
    assistant, report = Gemma4AssistantForCausalLM.from_pretrained(
        export(draft, tmp_path), output_loading_info=True
    )
    assert not any(report.values())
    sample, output = real_sample(model, MASKS[0], return_shared_kv_states=True)
    ours, anchors = logits_by_step(draft, [sample])
    for number, anchor in enumerate(anchors):
        for step, theirs in enumerate(assistant_logits(assistant, model, sample, output, anchor)):
            scored = ours[step, number].isfinite()
            assert scored.sum() == (3 * 16 if geometry else 272)
            torch.testing.assert_close(
                ours[step, number, scored], theirs[scored], atol=1e-4, rtol=1e-4
            )
            assert scored[theirs.argmax()]
    assistant.save_pretrained(tmp_path / "theirs")
    loaded = mtp.load(tmp_path / "theirs", weights_of(folder))
    assert torch.equal(logits_by_step(loaded, [sample])[0], ours)


@pytest.mark.parametrize("kind", ["dense", "experts"])
@torch.no_grad()
def test_a_native_head_is_the_targets_own_kind_of_layer(target, kind):
    """The twin's head is a copy of its last layer, so transformers' layer is the reference."""
    folder, model = target(kind)
    stored, inner = load_file(folder / "model.safetensors"), model.model
    draft, (sample, _) = mtp.load(folder, weights_of(folder)), real_sample(model, MASKS[0])

    def norm(name, x):
        return functional.rms_norm(x, (64,), 1 + stored[f"mtp.{name}.weight"], 1e-6)

    ids, anchor = sample.tensors["input_ids"], 7
    ours, anchors = logits_by_step(draft, [sample])
    states = sample.tensors["final"][: anchor + 1]
    for step in range(STEPS):
        embedded = norm("pre_fc_norm_embedding", inner.embed_tokens(ids[1 : len(states) + 1]))
        joined = torch.cat([embedded, norm("pre_fc_norm_hidden", states)], -1)
        x = (joined @ stored["mtp.fc.weight"].T)[None]
        rotation = inner.rotary_emb(x, torch.arange(len(states)).expand(3, 1, -1))
        last = norm("norm", inner.layers[1](x, position_embeddings=rotation)[0, -1:])
        expected = model.lm_head(last)[0]
        torch.testing.assert_close(
            ours[step, anchors.index(anchor)], expected, atol=1e-4, rtol=1e-4
        )
        states = torch.cat([states, last])


@pytest.mark.parametrize(("kind", "geometry"), DRAFTS)
@torch.no_grad()
def test_training_on_packed_rows_computes_what_drafting_step_by_step_does(
    target, kind, geometry, monkeypatch
):
    folder, model = target(kind)
    draft, before = make_draft(folder, geometry), [real_sample(model, m)[0] for m in MASKS[1:]]
    sample, offset = real_sample(model, MASKS[0])[0], sum(map(len, MASKS[1:]))
    trained, anchors = logits_by_step(draft, [*before, sample])
    tensors, proposer, done, drafted = sample.tensors, draft.proposer(), 0, []

    def the_stored_token(hidden):
        drafted.append(draft.model.logits(hidden)[0, 0])
        return tensors["input_ids"][None, None, done + len(drafted)]

    monkeypatch.setattr(draft.model, "best_tokens", the_stored_token)
    for anchor in (3, 4, 11):
        new, done = slice(done, anchor + 1), anchor + 1
        verified = Verified(
            {name: tensors[name][None, new] for name in (*draft.reads, "final")},
            tensors["input_ids"][None, 1:][:, new],
            torch.arange(done)[None, new],
            torch.ones(1, done, dtype=torch.bool),
            torch.tensor([anchor - new.start]),
            [],
        )
        drafted.clear()
        proposer.propose(verified, STEPS)
        expected = trained[:, anchors.index(offset + anchor)]
        torch.testing.assert_close(torch.stack(drafted), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("heard", ["sliding_attention", "full_attention"])
@torch.no_grad()
def test_each_layer_reads_its_own_kind_of_kv_within_its_reach(target, heard):
    """Through the whole model, with the other kind's layers silenced."""
    folder, model = target("gemma")
    draft, samples = make_draft(folder), [real_sample(model, m)[0] for m in (MASKS[3], MASKS[0])]
    for layer, own in zip(draft.model.stack, draft.model.config.layers, strict=True):
        layer.self_attn.o_proj.weight *= own.kind == heard
    plain, anchors = logits_by_step(draft, samples)
    anchor, start = 21, len(MASKS[3])

    def matters(layer, row):
        state = samples[row >= start].tensors[f"layer_{layer}"][row - start * (row >= start)]
        state.neg_()
        changed = logits_by_step(draft, samples)[0]
        state.neg_()
        return (changed != plain)[:, anchors.index(anchor)].any(-1).tolist()

    first = anchor + 1 - WINDOW if heard == "sliding_attention" else start
    for kind, layer in (("sliding_attention", 2), ("full_attention", 3)):
        expected = [[kind == heard and first <= row <= anchor] * STEPS for row in range(26)]
        assert [matters(layer, row) for row in range(26)] == expected


@pytest.mark.parametrize(("kind", "geometry"), DRAFTS)
def test_the_loss_and_its_gradients_are_those_of_a_slow_reference(target, kind, geometry):
    folder, model = target(kind)
    options = {
        "mtp_step_weights": "3,0.5,1.5",
        "centroid_loss_weight": 0.3,
        "cross_entropy_share": 0.25,
    }
    draft = make_draft(folder, geometry, **options)
    pairs, expected = [real_sample(model, mask) for mask in MASKS], 0

    def loss(logits, wanted, label):
        apart = functional.kl_div(logits.log_softmax(0), wanted, reduction="sum")
        return 0.75 * apart + 0.25 * functional.cross_entropy(logits, label)

    for sample, output in pairs:
        batch, ids = Batch.of([sample]), sample.tensors["input_ids"]
        anchors = Anchors.of(batch, STEPS)
        for step, hiddens in enumerate(draft.unrolled(batch, anchors)):
            for at, hidden in zip(anchors.indices + step + 2, hiddens, strict=True):
                if at < len(ids) and batch.loss_mask[at]:
                    wanted = output.logits[0, at - 1].softmax(0)
                    each = loss(draft.model.head @ hidden, wanted, ids[at])
                    if geometry:
                        own = draft.model.masked_embedding
                        groups = own.token_ordering.view(17, -1)
                        label = (groups == ids[at]).nonzero()[0, 0]
                        each = each + 0.3 * loss(
                            own.centroids(hidden), wanted[groups].sum(1), label
                        )
                    expected += (0.6, 0.1, 0.3)[step] * each
    found, weights = draft.loss(Batch.of([sample for sample, _ in pairs])), list(draft.parameters())
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=0)
    for ours, slow in zip(
        *(torch.autograd.grad(x, weights) for x in (found, expected)), strict=True
    ):
        assert 0 <= (ours - slow).norm() < 1e-3 * slow.norm()


@pytest.mark.parametrize(("kind", "geometry"), DRAFTS)
def test_the_loss_runs_in_bf16_on_no_tokens_and_with_no_value_read_back(target, kind, geometry):
    folder, model = target(kind)
    draft = make_draft(folder, geometry)
    draft.loss(Batch.of([real_sample(model, [0, 1])[0]])).backward()
    assert not any(weight.grad.any() for weight in draft.parameters())
    batch = Batch.of([real_sample(model, mask)[0] for mask in MASKS])
    exact = draft.loss(batch).item()
    with torch.autocast("cpu", torch.bfloat16):
        half = draft.loss(batch)
    half.backward()
    assert half.item() == pytest.approx(exact, rel=0.03)
    draft.zero_grad()
    batch.tensors = {
        k: x.bfloat16() if x.is_floating_point() else x for k, x in batch.tensors.items()
    }
    for weight in draft.parameters():
        weight.data = weight.data.bfloat16()
    draft.to("meta").loss(batch.to(torch.device("meta"))).backward()
    assert all(weight.grad is not None for weight in draft.parameters())


def test_tokens_that_are_alike_share_a_centroid_and_the_inverse_follows_a_load(target):
    torch.manual_seed(0)
    owners = torch.randperm(60) % 3
    rows = torch.tensor([-10.0, 0, 10])[owners, None] + torch.randn(60, 8)
    groups = owners[order_tokens(rows, torch.arange(60), 3)].view(3, 20)
    assert (groups == groups[:, :1]).all()
    own = make_draft(target("gemma")[0], CENTROIDS).model.masked_embedding
    own.load_state_dict(own.state_dict() | {"token_ordering": (order := torch.randperm(272))})
    assert torch.equal(own.centroid_of[order], torch.arange(272) // 16)
    with pytest.raises(StepError, match="7 centroids do not divide"):
        make_draft(target("gemma")[0], {"num_centroids": 7})


def test_an_assistant_of_another_target_is_refused(target, tmp_path):
    export(make_draft(target("gemma")[0]), tmp_path)
    with pytest.raises(StepError, match="layer 2 is not shaped as the target's"):
        mtp.load(tmp_path, weights_of(target("gemma-shared")[0]))


@pytest.mark.shared
def test_the_published_gemma_config_gives_its_last_layer_of_each_kind(shared):
    config = json.loads((shared / "models/configs/google--gemma-4-31B-it.json").read_text())
    found = kv_sources(config["text_config"]).values()
    shapes = [(a.layer, a.kv_heads, a.head_size, a.window, a.keys_are_values) for a in found]
    assert shapes == [(58, 16, 256, 1024, False), (59, 4, 512, None, True)]


@pytest.mark.parametrize("stacked", [False, True])
def test_a_native_export_links_other_shards_keeps_names_and_leaves_its_source(tmp_path, stacked):
    source = save_target(tmp_path / "source", "experts")
    tensors = load_file(source / "model.safetensors")
    head = to_stored(from_stored(tensors, 4), stacked)
    rest = {name: tensor for name, tensor in tensors.items() if not name.startswith("mtp.")}
    mixed = {"lm_head.weight": rest.pop("lm_head.weight")} | head
    for name, held in (("a.safetensors", rest), ("b.safetensors", mixed)):
        (source / name).write_bytes((source / "model.safetensors").read_bytes())
        change_tensors(source / name, lambda _, held=held: held)
    (source / "model.safetensors").unlink()
    files = dict.fromkeys(rest, "a.safetensors") | dict.fromkeys(mixed, "b.safetensors")
    (source / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    before = {file.name: file.read_bytes() for file in source.iterdir()}

    draft = make_draft(source)
    folder = export(draft, tmp_path / "export")
    assert {file.name: file.read_bytes() for file in source.iterdir()} == before
    assert (folder / "a.safetensors").samefile(source / "a.safetensors")
    assert not (folder / "config.json").samefile(source / "config.json")
    stored = [name for file in folder.glob("*.safetensors") for name in load_file(file)]
    assert sorted(stored) == sorted(files), "each tensor once, under its own name"
    loaded = mtp.load(folder, weights_of(source))
    torch.testing.assert_close(loaded.state_dict(), draft.state_dict(), atol=0, rtol=0)
    whole = AutoModelForCausalLM.from_pretrained(folder)
    assert torch.equal(whole.lm_head.weight, tensors["lm_head.weight"])


def test_a_native_export_outlives_a_source_on_another_file_system(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EXDEV, "Invalid cross-device link")

    source = save_target(tmp_path / "cache", "dense")
    change_tensors(source / "model.safetensors", without_head)
    wanted = load_file(source / "model.safetensors")["lm_head.weight"].clone()
    monkeypatch.setattr("os.link", refuse)
    folder = export(make_draft(source), tmp_path / "export")
    shutil.rmtree(source)
    assert torch.equal(AutoModelForCausalLM.from_pretrained(folder).lm_head.weight, wanted)


def without_head(tensors):
    return {name: tensor for name, tensor in tensors.items() if not name.startswith("mtp.")}


def test_a_head_with_a_tensor_missing_is_refused_and_none_at_all_starts_fresh(tmp_path):
    file = save_target(tmp_path / "model", "dense", mtp_num_hidden_layers=1) / "model.safetensors"
    change_tensors(file, lambda held: {k: w for k, w in held.items() if k != "mtp.fc.weight"})
    with pytest.raises(StepError, match=r"fc\.weight"):
        make_draft(file.parent)
    change_tensors(file, lambda held: {k: w for k, w in held.items() if "mtp." not in k})
    folder = export(make_draft(file.parent), tmp_path / "export")
    assert load_file(folder / "model-mtp.safetensors")["mtp.fc.weight"].shape == (64, 128)
