"""Prompts with media through the four stages, against transformers' own way."""

import base64
import io
import json
import shutil
from functools import cache

import pytest
import torch
from safetensors.torch import load_file

from common.errors import StepError
from common.formats.conversations import Tokens, read_conversations
from common.formats.parts import PartFolder
from common.samples.stored import StoredSamples
from common.targets.chat import Chat
from common.targets.classes import decoder
from common.targets.target import Target
from tests.support.commands import BENCH, DUMP, QUERY, TRAIN, conversations, run_step
from tests.support.media import IMAGES, save_target, user
from tests.support.tiny import write_jsonl

pytestmark = [pytest.mark.media, pytest.mark.xdist_group("media")]

TYPES, TOKENS = ["qwen3_5", "qwen3_omni_moe", "idefics3"], 6


def query(folder, data, save, *words):
    paths = ["--data", data, "--save", save, "--max-tokens", TOKENS]
    run_step(QUERY, "--model", folder / "model", "--", *paths, *words)


def dump(folder, data, save, *words):
    paths = ["--input-data", data, "--output-dir", save]
    run_step(DUMP, "--model", folder / "model", *paths, *words)
    stored = PartFolder.open(save, "hidden-states")
    source = StoredSamples(stored, stored.published(), ["final"], 9999)
    return source.read(range(len(source.index.lengths)))


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    @cache
    def make(model_type):
        folder = save_target(tmp_path_factory.mktemp(model_type), model_type)
        query(folder, folder / "prompts.jsonl", folder / "data", "--batch-size", 4)
        return folder, dump(folder, folder / "data", folder / "states")

    return make


@torch.no_grad()
def as_transformers_runs_it(model, chat, messages, ids):
    """One sample alone. The model works out its positions itself."""
    tokens, seen = torch.tensor([ids]), {}
    inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
    if media := chat.media(messages):
        own = media.processed()
        assert own.ids == ids[: len(own.ids)]
        added = (0, len(ids) - len(own.ids))
        inputs |= own.tensors
        inputs |= {k: torch.nn.functional.pad(v, added)[None] for k, v in own.per_token.items()}
    stack = decoder(model)

    def keep_positions(_, words, named):
        seen["positions"] = named.get("position_ids", words[-1])

    with (
        stack.rotary_emb.register_forward_pre_hook(keep_positions, with_kwargs=True),
        stack.register_forward_hook(lambda _, __, output: seen.update(final=output[0][0])),
    ):
        for part in model.modules():
            vars(part).update({"rope_deltas": None} if "rope_deltas" in vars(part) else {})
        logits = model(**inputs, use_cache=False).logits[0]
    return logits, seen["final"], seen["positions"]


@pytest.mark.parametrize("model_type", TYPES)
def test_answers_states_and_positions_are_those_of_transformers(made, model_type):
    folder, stored = made(model_type)
    target = Target(str(folder / "model"))
    model, chat = target.load_model(with_encoders=True), Chat(target)
    chats = read_conversations(folder / "data/part-00000.jsonl")
    samples = [(each, sample) for each in chats for sample in each.samples]
    assert len(stored) == len(samples) >= 5
    lagging = 0
    for (owner, sample), found in zip(samples, stored, strict=True):
        ids = found.tensors["input_ids"].tolist()
        assert ids == sample.input_ids[: len(ids)]
        messages = owner.messages[: sample.asked[-1]] if sample.asked else []
        logits, final, positions = as_transformers_runs_it(model, chat, messages, ids)
        answer = found.tensors["loss_mask"].nonzero()[:, 0]
        assert logits[answer - 1].argmax(-1).tolist() == [ids[at] for at in answer]
        torch.testing.assert_close(found.tensors["final"], final, atol=1e-4, rtol=1e-4)
        assert not chat.placeholders.intersection(ids[at] for at in answer)
        if target.shape.has_mrope:
            own = found.tensors["position_ids"]
            assert own.tolist() == positions.expand(3, 1, -1)[:, 0].T.tolist()
            lagging += int(own[-1, 0]) != len(ids) - 1
    assert lagging >= 3 * target.shape.has_mrope
    assert target.shape.has_mrope == (model_type != "idefics3")


def test_grids_and_lengths_are_stored_beside_the_states(made):
    text, image, video, sound, *_ = made("qwen3_omni_moe")[1]
    assert text.extras == {}
    assert image.extras["image_grid_thw"].tolist() == [[1, 6, 6]]
    assert video.extras["video_grid_thw"].tolist() == [[2, 4, 4]]
    assert sound.extras["audio_seqlens"].tolist() == [25]


def edited(folder, tmp_path, change):
    """The query's output, as if its engine had rendered each image otherwise."""
    data = shutil.copytree(folder / "data", tmp_path / "data")
    rows, image = conversations(data), Target(str(folder / "model")).shape.placeholders["image"]
    for sample in (s for row in rows for s in row["samples"] if image in s["input_ids"]):
        at = sample["input_ids"].index(image)
        at, token = change(at, image)
        sample["input_ids"].insert(at, token)
        sample["loss_mask"].insert(at, 0)
    write_jsonl(data / "part-00000.jsonl", rows)
    receipt = data / "receipts/00000.json"
    receipt.write_text(json.dumps({"counts": json.loads(receipt.read_text())["counts"]}))
    return data, [sample["input_ids"] for row in rows for sample in row["samples"]]


def test_a_newline_that_only_the_server_wrote_is_shown_and_costs_no_sample(made, tmp_path, capsys):
    folder, before = made("qwen3_5")
    [newline] = Target(str(folder / "model")).tokenizer.encode("\n", add_special_tokens=False)
    data, ids = edited(folder, tmp_path, lambda at, _: (at - 1, newline))
    after, said = dump(folder, data, tmp_path / "states"), capsys.readouterr().out
    assert [sample.tensors["input_ids"].tolist() for sample in after] == ids
    assert after[1].tensors["position_ids"][-1, 0] == before[1].tensors["position_ids"][-1, 0] + 1
    at = ids[1].index(newline) + 1
    assert (
        f"conversation 1: its ids first differ at position {at}: ['Ċ', '<|vision_start|>'" in said
    )
    assert "3 samples rendered differently" in said


def test_other_placeholders_are_counted_and_too_many_fail_the_dump(made, tmp_path, capsys):
    folder, before = made("qwen3_5")
    data, _ = edited(folder, tmp_path, lambda at, image: (at, image))
    with pytest.raises(StepError, match=r"3 of 4 .* position \d+: .* 10 placeholders, .* make 9"):
        dump(folder, data, tmp_path / "states")
    assert not list(tmp_path.glob("states/part-*"))
    assert len(dump(folder, data, tmp_path / "states", "--max-broken-share", 1)) == len(before) - 3
    assert "3 samples mismatched" in capsys.readouterr().out


def test_no_length_cuts_through_a_run_of_placeholders():
    sample = Tokens(
        [1, 9, 9, 2, 3, 4, 9, 9, 9, 5, 6, 9, 7], [0, 0, 0, 1, 1, *[0] * 4, *[1] * 4], [1, 3]
    )
    cut = [sample.cut(length, {9}) for length in range(1, 14)]
    assert [len(each.input_ids) for each in cut] == [0, 0, 0, 4, 5, 5, 5, 5, 5, 10, 11, 11, 11]
    assert [cut[6].asked, cut[-1].asked] == [[1], [1, 3]]
    assert Tokens([1, 9, 2], [0, 1, 1]).cut(9, {9}).loss_mask == [0, 0, 1]


def test_a_missing_broken_or_oversized_file_costs_only_its_row(made, tmp_path, capsys):
    from PIL import Image

    folder, _ = made("qwen3_5")
    good = base64.b64decode(IMAGES[0]["image_url"]["url"].partition(",")[2])
    Image.new("1", (9000, 9000)).save(vast := io.BytesIO(), "PNG")
    files = {"good": good, "cut": good[:80], "large": good * 9999, "vast": vast.getvalue()}
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    rows = [{"prompt": "What?", "image": name} for name in [*files, "gone", *["good"] * 7]]
    rows += [{"prompt": "What?", kind: "good"} for kind in ("video", "audio")]
    rows += [{"messages": [user("Is <image> a tag?")]}]
    limits = ["--max-media-mb", 1, "--max-broken-share", 0.5]
    query(folder, write_jsonl(tmp_path / "rows.jsonl", rows), tmp_path / "data", *limits)
    said = capsys.readouterr().out
    reasons = {2: "is broken", 3: "--max-media-mb", 4: "pixels", 5: "No such file", 13: "is broken"}
    for line, reason in (reasons | {14: "takes no audio", 15: "stands for media"}).items():
        assert any(f"rows.jsonl:{line}: " in each and reason in each for each in said.splitlines())
    assert len(conversations(tmp_path / "data")) == 8


def test_conversations_from_elsewhere_bring_their_media(made, tmp_path):
    folder, _ = made("qwen3_5")
    row = [user(IMAGES[0], "What?"), {"role": "assistant", "content": "A shape."}]
    data = write_jsonl(tmp_path / "rows.jsonl", [{"messages": row}])
    [sample] = dump(folder, data, tmp_path / "states")
    assert sample.extras["image_grid_thw"].tolist() == [[1, 6, 6]]
    assert int(sample.tensors["loss_mask"].sum()) == len("A shape.") + 1


def test_online_training_refuses_media_rather_than_leave_them_out(made, tmp_path):
    data = made("qwen3_5")[0] / "data"
    paths = [f"training.output_dir={tmp_path}/train", f"training.export_dir={tmp_path}/export"]
    with pytest.raises(StepError, match="hold media"):
        run_step(TRAIN, f"data.data_path={data}", *paths)


@pytest.mark.parametrize("positions", ["index", "temporal", "mrope"])
def test_a_draft_gets_the_same_positions_in_training_and_in_decoding(made, tmp_path, positions):
    from common.drafts.chain.unroll import Anchors, unroll
    from common.drafts.eagle3 import draft as eagle3
    from common.engines.hf.engine import HfEngine
    from common.engines.protocol import Request, Sampling, Speculation
    from common.samples.batch import Batch
    from common.targets.weights import TargetWeights

    folder, _ = made("qwen3_omni_moe")
    run_step(
        TRAIN,
        f"data.offline_data_path={folder}/states",
        *(f"training.output_dir={tmp_path}/train", f"training.export_dir={tmp_path}/export"),
        *("training.max_steps=2", "training.answer_only_loss=false", "eagle.draft_vocab_size=500"),
        *[f"eagle.draft_positions={positions}"] * (positions != "index"),
    )
    config = json.loads((tmp_path / "export/config.json").read_text())
    assert config["draft_positions"] == positions
    assert ("mrope_section" in config["rope_parameters"]) == (positions == "mrope")
    target = Target(str(folder / "model"))
    kept = load_file(tmp_path / "export/model.safetensors")["t2d"]
    assert not kept[list(target.shape.placeholders.values())].any()

    draft = eagle3.load(tmp_path / "export", TargetWeights.load(target, ["embedding", "head"]))
    dumped = PartFolder.open(folder / "states", "hidden-states")
    text, image, video = StoredSamples(dumped, [0], draft.reads, 999).read(range(3))
    batch = Batch.of([image, text, video])
    anchors = Anchors.of(batch, 1)
    [trained] = unroll(draft.model, batch, anchors)
    owner = read_conversations(dumped.root.parent / "data/part-00000.jsonl")[2]
    start, media = owner.samples[0].answer_starts[0], Chat(target).media(owner.messages[:1])
    request, drafted = Request(owner.samples[0].input_ids[:start], TOKENS, media=media), []
    draft.model.best_tokens = lambda hidden: drafted.append(hidden) or torch.tensor([[0]])
    engine = HfEngine(target.load_model(with_encoders=True))
    engine.generate([request], Sampling(frozenset()), 1, Speculation("eagle3", 1, draft.proposer))
    later = anchors.indices >= sum(batch.lengths[:2]) + start - 1
    decoded = torch.cat(drafted)[: int(later.sum()), 0]
    assert len(decoded) == TOKENS - 1
    torch.testing.assert_close(decoded, trained[later], atol=1e-4, rtol=1e-4)
    del batch.tensors["position_ids"]
    [by_index] = unroll(draft.model, batch, anchors)
    assert torch.equal(by_index, trained) == (positions == "index")


def test_the_benchmark_gives_media_their_own_categories(made, tmp_path):
    folder, _ = made("idefics3")
    rows = [{"category": "art", "messages": [user(*media, "Hi")]} for media in ([], IMAGES[:1])]
    run_step(
        BENCH,
        *("--model", folder / "model", "--data", write_jsonl(tmp_path / "rows.jsonl", rows)),
        *("--speculative-algorithm", "ngram", "--output-length", 8, "--concurrency", 2),
        *("--save-dir", tmp_path / "bench"),
    )
    ngram = json.loads((tmp_path / "bench/results.json").read_text())["methods"]["ngram"]
    counts = {name: each["prompts"] for name, each in ngram["acceptance_by_category"].items()}
    assert (counts, ngram["identical_to_target"]) == ({"art": 1, "image": 1, "image: art": 1}, 1)
