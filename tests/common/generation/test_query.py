import json

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from common.errors import StepError, StopRequestedError
from common.formats.conversations import Conversation, Tokens
from common.formats.parts import PartFolder
from common.runtime.context import JobContext
from common.targets.chat import Chat
from common.targets.target import Target
from tests.support.commands import QUERY, conversations, run_step
from tests.support.tiny import save_tiny_model, write_jsonl, write_prompts


@pytest.fixture
def query(tmp_path, tiny_model):
    def query(*words, rows=None, save="out", job=None):
        data = (
            write_jsonl(tmp_path / "p.jsonl", rows)
            if rows
            else write_prompts(tmp_path / "p.jsonl", 11)
        )
        common = ["--data", data, "--save", tmp_path / save, "--max-tokens", 6, "--part-size", 2]
        run_step(QUERY, "--model", tiny_model, "--", *common, *words, job=job)
        return conversations(tmp_path / save)

    return query


def test_every_assistant_turn_is_what_transformers_generates(query, tiny_model):
    turns = [("system", "Be brief"), ("user", " One? "), ("assistant", "OLD"), ("user", "Two?")]
    [stored] = query(rows=[{"messages": [{"role": r, "content": c} for r, c in turns]}])
    messages = stored["messages"]
    assert [m["content"] for m in messages if m["role"] != "assistant"] == [
        "Be brief",
        " One? ",
        "Two?",
    ]
    tokenizer = AutoTokenizer.from_pretrained(tiny_model)
    model, expected = AutoModelForCausalLM.from_pretrained(tiny_model), []
    for end in (2, 4):
        ids = tokenizer.apply_chat_template(messages[:end], add_generation_prompt=True)["input_ids"]
        whole = model.generate(torch.tensor([ids]), max_new_tokens=6, do_sample=False)[0].tolist()
        expected += whole[len(ids) :]
    samples = stored["samples"]
    pairs = [p for s in samples for p in zip(s["input_ids"], s["loss_mask"], strict=True)]
    assert [token for token, supervised in pairs if supervised] == expected
    assert samples[-1]["input_ids"] == whole


def test_a_turn_starts_its_own_sample_only_where_the_template_rewrote_history():
    conversation = Conversation(0, 0)
    conversation.add_turn([1, 2], [3])
    conversation.add_turn([1, 2, 3, 4], [5, 6])
    conversation.add_turn([1, 2, 4, 7], [8])
    assert conversation.samples == [
        Tokens([1, 2, 3, 4, 5, 6], [0, 0, 1, 0, 1, 1]),
        Tokens([1, 2, 4, 7, 8], [0, 0, 0, 0, 1]),
    ]


def test_template_arguments_reach_the_template(query, tiny_model):
    decode = AutoTokenizer.from_pretrained(tiny_model).decode
    off = query("--chat-template-kwargs", '{"enable_thinking": false}', save="off")
    assert "plainly: " in decode(off[0]["samples"][0]["input_ids"])
    assert "plainly: " not in decode(query()[0]["samples"][0]["input_ids"])


def test_elements_of_any_array_together_give_the_conversations_of_one(query, tmp_path):
    sampled = ["--temperature", 1]
    first = query(*sampled, save="array", job=JobContext(element=1, elements=4))
    assert [c["id"] for c in first] == [2, 3, 10]
    made = (tmp_path / "array/part-00001.jsonl").stat().st_ino
    for element in range(3):
        together = query(*sampled, save="array", job=JobContext(element=element, elements=3))
    assert together == query(*sampled)
    assert (tmp_path / "array/part-00001.jsonl").stat().st_ino == made


def test_told_to_stop_it_finishes_one_part_and_says_that_it_saved(query, tmp_path):
    job = JobContext(stop_file=tmp_path / "stop", saved_file=tmp_path / "saved")
    job.request_stop()
    with pytest.raises(StopRequestedError):
        query(job=job)
    assert len(conversations(tmp_path / "out")) == 2
    assert job.saved_file.exists()


def test_long_prompts_are_skipped_whole_and_counted(query, tmp_path, capsys):
    rows = [{"prompt": "a"}, {"prompt": "b" * 60}, {"turns": ["c", "d" * 60]}]
    assert [c["id"] for c in query("--max-total-length", 40, rows=rows)] == [0, 2]
    assert "p.jsonl:2: " in capsys.readouterr().out
    counts = PartFolder.open(tmp_path / "out", "conversations").counts([0, 1])
    assert (counts["prompts_skipped"], counts["turns_dropped"]) == (1, 2)
    with pytest.raises(StepError, match="--max-total-length"):
        query("--max-total-length", 5, save="none")


def test_a_folder_never_takes_other_settings_prompts_or_versions(query, tmp_path):
    query()
    with pytest.raises(StepError, match="max_tokens was 6 and is now 7"):
        query("--max-tokens", 7)
    with pytest.raises(StepError, match="prompts was"):
        query(rows=[{"prompt": "other"}])
    manifest = tmp_path / "out/manifest.json"
    manifest.write_text(newer := json.dumps(json.loads(manifest.read_text()) | {"version": 99}))
    with pytest.raises(StepError, match="version 99"):
        query()
    assert manifest.read_text() == newer


def test_the_target_writes_prompts_of_its_own_and_answers_them_as_any_other(query):
    written = query("--write-prompts", 5, "--written-turns", 2)[11:]
    assert [each["id"] for each in written] == list(range(11, 16))
    assert [m["role"] for m in written[0]["messages"]] == ["user", "assistant"] * 2
    assert len({each["key"] for each in written}) == 5
    given = query(rows=[{"messages": each["messages"]} for each in written], save="given")
    assert [each | {"id": 0} for each in given] == [each | {"id": 0} for each in written]


def test_written_prompts_follow_the_seed_and_not_the_batch(query):
    def asked(*words, save):
        return [c["messages"][0] for c in query("--write-prompts", 4, *words, save=save)[11:]]

    assert asked("--batch-size", 1, save="a") == asked(save="b") != asked("--seed", 1, save="c")


def test_a_trial_takes_given_and_written_prompts_in_proportion(query, tmp_path):
    found = query("--write-prompts", 33, "--trial-samples", 8)
    assert [c["messages"][0]["content"][:4] == "Say " for c in found] == [True] * 2 + [False] * 6
    assert PartFolder.open(tmp_path / "out", "conversations").manifest.facts["rows_available"] == 44


def test_a_question_opens_where_the_user_would_write_and_ends_with_their_turn(tmp_path):
    template = "{% for m in messages %}{{ m.role }}:{{ m.content }}<|start|>{% endfor %}go"
    target = Target(str(save_tiny_model(tmp_path / "model", template)))
    ids, stops = Chat(target).question_opening([{"role": "system", "content": "Hi"}])
    assert target.tokenizer.decode(ids) == "system:Hi<|start|>user:"
    assert set(map(target.tokenizer.decode, stops)) == {"<|start|>", "<|end|>"}
