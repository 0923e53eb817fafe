import csv
import gzip
import io
import json
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from common.errors import BrokenRowError, StepError
from common.prompts.messages import to_messages
from common.prompts.prompt_set import PromptSet, Rejects
from common.prompts.sources import is_hub_name

TEXTS = ["  Plain, with spaces ", 'Two\nlines; "quoted"', "naïve 日本語 \u2028 😀 $(x) {{ y }}"]
ROWS = [{"prompt": text} for text in TEXTS]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def asked(source, **settings):
    prompts = PromptSet(str(source), **settings).read(Rejects())
    return [m["content"] for prompt in prompts for m in prompt.messages if m["role"] == "user"]


def as_csv(delimiter=","):
    stream = io.StringIO()
    writer = csv.writer(stream, delimiter=delimiter, lineterminator="\n")
    writer.writerows([["id", "Prompt "], *enumerate(TEXTS)])
    return stream.getvalue()


FILES = {
    "a.jsonl": JSONL,
    "blank.JSONL": "\n\n" + JSONL.replace("\n", "\n \n").rstrip(),
    "lines.json": JSONL,
    "array.json": json.dumps(ROWS, indent=2),
    "one-line.json": json.dumps(ROWS),
    "strings.json": json.dumps(TEXTS),
    "wrapped.json": json.dumps({"version": 2, "data": ROWS}, indent=1),
    "list.jsonl": json.dumps(ROWS),
    "jq.json": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "a.csv": as_csv(),
    "excel.csv": "sep=;\nMy prompts;\n\n" + as_csv(";") + ";\n",
    "a.tsv": as_csv("\t"),
}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, name, encoding, newline):
    (tmp_path / name).write_text(FILES[name], encoding, newline=newline)
    assert asked(tmp_path / name) == TEXTS


def test_parquet_gzip_and_text_files_in_a_folder_are_read_in_name_order(tmp_path):
    import pyarrow
    from pyarrow import parquet

    parquet.write_table(pyarrow.Table.from_pylist(ROWS), tmp_path / "a.parquet")
    (tmp_path / "b.jsonl.gz").write_bytes(gzip.compress(JSONL.encode()))
    (tmp_path / "c.txt").write_text("one\n\n two\n")
    (tmp_path / "README.txt").write_text("not a prompt")
    assert asked(tmp_path) == [*TEXTS, *TEXTS, "one", " two"]


def test_cells_lose_leading_spaces_only_under_a_header_that_is_padded_too(tmp_path):
    (tmp_path / "a.csv").write_text('id, prompt\n1, "a, b"\n')
    assert asked(tmp_path / "a.csv") == ["a, b"]


def test_a_folder_gives_its_train_split_unless_another_is_named(tmp_path):
    for split in ("train-000", "test-000"):
        (tmp_path / f"{split}.txt").write_text(split)
    assert asked(tmp_path) == ["train-000"]
    assert asked(tmp_path, split="test") == ["test-000"]


@pytest.mark.parametrize(
    "row",
    [
        {
            "messages": [
                {"role": "user", "content": "A\n\nB"},
                {"role": "assistant", "content": "x"},
            ]
        },
        {"Messages": [{"Role": "User", "content": [{"type": "text", "text": "A\n\nB"}]}]},
        {"messages": json.dumps([{"role": "user", "content": "A\n\nB"}])},
        {"conversations": [{"from": "human", "value": "A\n\nB"}, {"from": "gpt", "value": "x"}]},
        {"turns": ["A\n\nB"], "messages": None},
        {"prompt": ["A\n\nB"]},
        {"instruction": "A", "input": "B", "output": "x"},
        {"PROMPT ": "A\n\nB"},
    ],
)
def test_every_shape_of_row_gives_the_same_request(row):
    first, second = to_messages(row)
    assert first == {"role": "user", "content": "A\n\nB"}
    assert second["role"] == "assistant"


def test_broken_rows_are_named_by_line_counted_and_skipped(tmp_path, capsys):
    lines = [b'{"prompt": "a"}', b"", b'{"prompt": "b', b'{"text": 1}', b'{"prompt": "caf\xe9"}']
    path = tmp_path / "p.jsonl"
    path.write_bytes(b"\n".join([*lines, b"[" * 100_000, b'{"prompt": "z"}']))
    survey = PromptSet(str(path)).survey(max_broken_share=0.9)
    assert (survey.rows, survey.broken) == (2, 4)
    said = capsys.readouterr().out
    for line, cause in [(3, "not valid JSON"), (4, "no prompt"), (5, "`prompt` is not valid Uni")]:
        assert f"{path}:{line}: {cause}" in said
    with pytest.raises(StepError, match=r"4 of 6 rows.*p\.jsonl:3"):
        PromptSet(str(path)).survey(max_broken_share=0.5)


@pytest.mark.parametrize(
    ("name", "text", "place"),
    [
        ("a.json", '[\n{"prompt": "a"},\n{"prompt" "b"}\n]', "a.json:3"),
        ("cut.json", '[\n{"prompt": "a"},\n', "cut.json:3"),
        ("comma.json", '[\n{"prompt": "a"},\n]', "comma.json:3: .* remove the comma"),
        ("fence.json", "```json\n[]\n```", "fence.json:1: .* remove Markdown's code fence"),
        ("lists.jsonl", f"{json.dumps(ROWS)}\n" * 2, "lists.jsonl:2: the file must hold one list"),
        ("a.csv", 'prompt\nfine\n"open\nswallowed\n', "a.csv:3"),
        ("b.csv", "name,age\nx,1\n", "b.csv:1"),
        ("a.parquet", "not parquet", "a.parquet"),
    ],
)
def test_a_file_that_cannot_be_read_on_fails_rather_than_lose_rows(tmp_path, name, text, place):
    (tmp_path / name).write_text(text)
    with pytest.raises(StepError, match=place):
        asked(tmp_path / name)


@pytest.mark.parametrize("name", ["big.jsonl", "big.json", "big.csv"])
def test_memory_does_not_grow_with_a_file(tmp_path, name):
    def peak(count):
        rows = [{"prompt": "x" * 2000}] * count
        texts = {
            "big.jsonl": "\n".join(map(json.dumps, rows)),
            "big.json": json.dumps(rows, indent=1),
            "big.csv": "\n".join(["prompt", *(row["prompt"] for row in rows)]),
        }
        (tmp_path / name).write_text(texts[name])
        tracemalloc.start()
        assert PromptSet(str(tmp_path / name)).survey(0).rows == count
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    assert peak(1600) < 1.3 * peak(200)


def test_only_names_that_cannot_be_paths_go_to_the_hub():
    assert all(map(is_hub_name, ["org/set", "org/set:subset", "org/set/raw/question.jsonl"]))
    assert not any(map(is_hub_name, ["/org/set", "./org/set", "data/a.jsonl", "a", "a/b/c"]))


def test_a_hub_data_set_is_streamed_by_split(hub):
    held_back = b'{"prompt": "held back"}\n'
    hub.push("acme/prompts", {"train.jsonl": JSONL.encode(), "test.jsonl": held_back})
    assert asked("acme/prompts") == TEXTS
    assert asked("acme/prompts", split="test") == ["held back"]
    with pytest.raises(StepError, match="no split 'dev'"):
        asked("acme/prompts", split="dev")


KEYS = st.sampled_from(["messages", "turns", "prompt", "role", "content", "system", "input"])
LEAVES = st.none() | st.integers() | st.sampled_from(["user", "assistant", "", "[1]", "hi"])


@given(st.recursive(LEAVES, lambda inner: st.lists(inner) | st.dictionaries(KEYS, inner)))
def test_any_json_value_is_a_conversation_or_a_broken_row(value):
    try:
        messages = to_messages(value)
    except BrokenRowError:
        return
    assert all(isinstance(message["content"], str) for message in messages)
    assert any(message["role"] == "user" for message in messages)


@pytest.mark.shared
def test_mt_bench_has_eighty_prompts_of_two_turns(shared):
    assert len(asked(shared / "prompts/mt_bench.jsonl")) == 160
