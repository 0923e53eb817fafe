"""Prepared prompts: what is chosen from one source and from a mix, and how a run grows."""

import json
import re

import pytest

from common import notices
from common.errors import StepError, TransientError
from common.formats.parts import PartFolder
from common.formats.prepared import BENCHMARK_VARIABLE, VARIABLE, PreparedFolder
from common.options.parser import parse_or_fail
from common.prompts.prompt_set import PromptSet
from common.runtime.context import JobContext
from common.steps import prepare as preparing
from common.steps.table import SCRIPTS
from tests.support.commands import BENCH, DUMP, QUERY, conversations, run_step
from tests.support.tiny import write_jsonl


def numbered(path, word, count):
    return write_jsonl(path, ({"prompt": f"{word} {n}"} for n in range(count)))


def asked(prompts):
    return [prompt.messages[0]["content"] for prompt in prompts]


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def prepare(tmp_path, tiny_model, monkeypatch):
    """Prepare the prompts of a query, and with `then_query` also run it."""
    monkeypatch.setattr(notices, "kept", [])

    def prepare(data, *words, then_query=False, folder="prepared", script=QUERY):
        monkeypatch.setenv(VARIABLE, str(tmp_path / folder))
        if isinstance(data, list):
            data = json.dumps(data, default=str)
        own = {
            QUERY: ["--", "--data", data, "--save", tmp_path / "data", "--max-tokens", 2],
            DUMP: ["--input-data", data, "--output-dir", tmp_path / "states"],
            BENCH: ["--data", data, "--speculative-algorithm", "NGRAM"],
        }
        words = ["--model", tiny_model, *own[script], *words]
        options = parse_or_fail(SCRIPTS[script].options, list(map(str, words)), {})
        preparing.run(options, JobContext())
        if then_query:
            run_step(script, *words)
        return PreparedFolder(tmp_path / folder)

    return prepare


@pytest.fixture
def mix(tmp_path):
    return [
        {"source": numbered(tmp_path / "a.jsonl", "A", 3000), "weight": 3, "name": "a"},
        {"source": numbered(tmp_path / "b.jsonl", "B", 1000), "weight": 1, "name": "b"},
    ]


def test_one_source_gives_its_first_usable_rows_with_their_duplicates(prepare, tmp_path):
    rows = [{"prompt": "one"}, {"other": 1}, {"prompt": "one"}, {"prompt": "two"}, {"prompt": "x"}]
    source = write_jsonl(tmp_path / "rows.jsonl", rows)
    folder = prepare(source, "--num-samples", 3)
    assert asked(folder.read()) == ["one", "one", "two"]
    assert list(folder.read(2)) == list(PromptSet(str(source), limit=3).read())[2:]
    assert folder.summaries[0].survey == PromptSet(str(source), limit=3).survey(0.5)
    [summary] = folder.summaries[0].sources
    assert (summary.read, summary.kept, list(summary.dropped.values())) == (4, 3, [1])


def test_a_mix_keeps_its_weights_and_draws_from_the_whole_of_each_source(prepare, mix):
    prompts = list(prepare(mix, "--num-samples", 400).read())
    numbers = {
        name: [int(text[2:]) for text in asked(p for p in prompts if p.source == name)]
        for name in "ab"
    }
    assert (len(numbers["a"]), len(numbers["b"])) == (300, 100)
    assert {number // 300 for number in numbers["a"]} == set(range(10))
    assert {number // 100 for number in numbers["b"]} == set(range(10))
    assert [prompt.source for prompt in prompts[:40]].count("b") == 10


def test_a_sample_follows_from_the_seed_alone_and_a_larger_one_contains_it(prepare, mix):
    small = set(asked(prepare(mix, "--num-samples", 40).read()))
    assert small < set(asked(prepare(mix, "--num-samples", 80).read()))
    assert len(small & set(asked(prepare(mix, "--num-samples", 40, "--seed", 1).read()))) < 5
    lines = mix[0]["source"].read_text().splitlines(keepends=True)
    mix[0]["source"].write_text("".join(reversed(lines)))
    assert set(asked(prepare(mix, "--num-samples", 40).read())) == small


def test_a_small_sample_of_a_large_source_is_the_start_of_its_whole_order(prepare, tmp_path):
    source = [numbered(tmp_path / "a.jsonl", "A", 12_000)]
    whole = asked(prepare(source).read())
    small = prepare(source, "--num-samples", 10)
    assert asked(small.read()) + asked(small.spare()) == whole[: 10 + 4096]


def test_a_mix_drops_duplicates_and_the_benchmarks_prompts(prepare, tmp_path, monkeypatch):
    first = [{"prompt": "one"}, {"prompt": " one\n"}, {"prompt": "one", "system": "Be brief."}]
    second = [{"prompt": "one", "answer": "1"}, {"prompt": "two"}, {"prompt": "measured"}]
    sources = [write_jsonl(tmp_path / "a.jsonl", first), write_jsonl(tmp_path / "b.jsonl", second)]
    own = write_jsonl(tmp_path / "bench.jsonl", [{"turns": ["measured"]}])
    monkeypatch.setenv(BENCHMARK_VARIABLE, str(prepare(own, folder="bench", script=BENCH).root))
    folder = prepare(sources)
    assert sorted(asked(folder.read())) == ["Be brief.", "one", "two"]
    assert [source.dropped for source in folder.summaries[0].sources] == [
        {"a duplicate": 1},
        {"a duplicate": 1, "in the benchmark": 1},
    ]


def test_a_source_that_runs_out_is_warned_of(prepare, tmp_path, mix):
    mix[0]["source"] = numbered(tmp_path / "few.jsonl", "A", 5)
    assert prepare(mix, "--num-samples", 40).rows == 40
    assert notices.kept == ["a has only 5 of the 30 prompts it is to give"]


def test_one_bad_source_fails_a_mix_and_leaves_nothing(prepare, tmp_path, mix):
    mix[1]["source"].write_text('{"prompt": "fine"}\n{"prompt": 1\n{"prompt": 2\n')
    with pytest.raises(StepError, match=r"2 of 3 rows cannot be used.*b\.jsonl:2"):
        prepare(mix)
    assert not files_in(tmp_path / "prepared")


def test_long_prompts_are_measured_and_fail_if_most_would_be_skipped(prepare, tmp_path):
    rows = [{"prompt": "word " * 50}] * 3 + [{"prompt": "hi"}] * 4
    [summary] = prepare(
        write_jsonl(tmp_path / "some.jsonl", rows), "--max-total-length", 100
    ).summaries
    assert summary.sources[0].lengths.too_long == 3
    assert re.match(r"3 of 7 sampled prompts .* --max-total-length 100", summary.warnings[0])
    with pytest.raises(StepError, match="most prompts are longer than --max-total-length"):
        prepare(write_jsonl(tmp_path / "most.jsonl", rows[:5]), "--max-total-length", 100)


def test_samples_show_which_tokens_carry_loss(prepare, tmp_path, capsys):
    prepare(write_jsonl(tmp_path / "a.jsonl", [{"prompt": "Why?", "answer": "So."}]), script=DUMP)
    assert r"Why?<|end|>\n<|start|>assistant\n⟦So.<|end|>⟧" in capsys.readouterr().out


def test_a_template_that_ignores_one_rows_tools_fails_before_the_query(prepare, tmp_path):
    rows = [{"prompt": f"Say {n}"} for n in range(2000)]
    rows[1500]["tools"] = [{"name": "look_up"}]
    with pytest.raises(StepError, match=r"a\.jsonl:1501: .*tools") as raised:
        prepare(write_jsonl(tmp_path / "a.jsonl", rows))
    assert raised.value.code == "template-loses-text"


def test_a_repaired_file_counts_only_until_the_query_has_begun(prepare, tmp_path):
    source = numbered(tmp_path / "a.jsonl", "Wrong", 3)
    prepare(source)
    assert asked(prepare(numbered(source, "Right", 2), then_query=True).read())[0] == "Right 0"
    assert asked(prepare(numbered(source, "Later", 2), then_query=True).read())[0] == "Right 0"
    assert "has changed, and this run keeps to the prompts" in notices.kept[0]


@pytest.mark.parametrize("kind", ["mix", "source", "source with written prompts"])
def test_a_grown_query_and_its_dump_keep_every_file_and_add_the_rest(
    prepare, tmp_path, tiny_model, mix, kind
):
    data, words, written = mix, [], 0
    if kind != "mix":
        data = mix[0]["source"]
    if "written" in kind:
        words, written = ["--write-prompts", 2], 2

    def grown_to(count):
        folder = prepare(data, "--num-samples", count, *words, then_query=True)
        both = ["--input-data", tmp_path / "data", "--output-dir", tmp_path / "states"]
        run_step(DUMP, "--model", tiny_model, *both)
        return folder, files_in(tmp_path / "data") | files_in(tmp_path / "states")

    _, before = grown_to(20)
    grown_to(25)
    folder, after = grown_to(44)
    assert before.items() < after.items()
    stored = conversations(tmp_path / "data")
    assert [each["id"] for each in stored] == list(range(44 + written))
    del stored[20 : 20 + written]
    assert [each["messages"][0]["content"] for each in stored] == asked(folder.read())
    dump = PartFolder.open(tmp_path / "states", "hidden-states")
    assert dump.published() == dump.manifest.planned_parts
    assert dump.counts(dump.published())["samples"] == 44 + written
    with pytest.raises(StepError, match="num_samples was 44 and is now 20"):
        prepare(data, "--num-samples", 20, *words, then_query=True)


def test_a_mix_grows_from_a_source_that_has_grown_but_a_changed_file_does_not(
    prepare, tmp_path, mix
):
    first = asked(prepare(mix, "--num-samples", 8, then_query=True).read())
    numbered(mix[0]["source"], "A", 6000)
    grown = asked(prepare(mix, "--num-samples", 16, then_query=True).read())
    assert (grown[:8], len(set(grown)), sum(text[0] == "A" for text in grown)) == (first, 16, 12)

    source = numbered(tmp_path / "c.jsonl", "C", 9)
    prepare(source, "--num-samples", 4, folder="other")
    with pytest.raises(StepError, match=r"the first 4 rows of .* are no longer those"):
        prepare(numbered(source, "D", 9), "--num-samples", 8, folder="other")


def push_shards(hub, word="Question"):
    def lines(first):
        rows = ({"prompt": f"{word} {n}"} for n in range(first, first + 30))
        return "".join(json.dumps(row) + "\n" for row in rows).encode()

    shards = {f"train-{n}.jsonl": lines(30 * n) for n in range(3)}
    return hub.push("acme/chat", {"README.md": b"# Chat\n", **shards})


@pytest.mark.parametrize("source", ["acme/chat", "acme/chat/train-0.jsonl"])
def test_the_query_needs_no_hub_and_a_run_grows_from_the_commit_it_began_with(
    hub, prepare, tmp_path, tiny_model, source
):
    commit = push_shards(hub)
    prepare(source, "--num-samples", 4)
    assert not any("train-2" in request for request in hub.requests if "resolve" in request)
    hub.requests.clear()
    words = ["--data", source, "--save", tmp_path / "data", "--max-tokens", 2, "--num-samples", 4]
    run_step(QUERY, "--model", tiny_model, "--", *words)
    assert not hub.requests
    push_shards(hub, "Changed")
    folder = prepare(source, "--num-samples", 20)
    assert asked(folder.read()) == [f"Question {n}" for n in range(20)]
    assert folder.summaries[-1].sources[0].commit == commit


def test_a_hub_that_fails_on_the_way_is_tried_again(hub, prepare):
    push_shards(hub)
    hub.fault = lambda request: 503 if request.endswith("train-1.jsonl") else None
    with pytest.raises(TransientError, match="answered 503"):
        prepare("acme/chat")
    hub.fault = lambda request: None
    assert prepare("acme/chat").rows == 90
