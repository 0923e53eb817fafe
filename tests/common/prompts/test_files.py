"""Formats, their limit on a row, and what a folder gives."""

import bz2
import csv
import gzip
import io
import json
import lzma
import random
import sys

import pyarrow
import pytest
from pyarrow import feather, parquet

from common import notices
from common.errors import StepError
from common.prompts.messages import parse_row
from common.prompts.readers import base, json_files
from common.prompts.rows import DATA_SUFFIXES
from common.prompts.sources import source_rows


@pytest.fixture(autouse=True)
def warnings(monkeypatch):
    monkeypatch.setattr(notices, "kept", [])
    return notices.kept


def asked(source, column=None, split=None):
    """Each user turn, or a row's problem."""
    found = []
    for row in source_rows(str(source), split, column):
        if row.problem:
            found.append(f"{row.place.removeprefix(str(source))}: {row.problem}")
        else:
            messages = parse_row(row.value, column).messages
            found += [message["content"] for message in messages if message["role"] == "user"]
    return found


def lines(*texts):
    return "".join(json.dumps({"prompt": text}) + "\n" for text in texts).encode()


def table(rows, **dialect):
    stream = io.StringIO()
    csv.writer(stream, **dialect).writerows(rows)
    return stream.getvalue().encode()


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def zstd(data):
    return pyarrow.compress(data, "zstd", asbytes=True)


PACKERS = {".gz": gzip.compress, ".bz2": bz2.compress, ".xz": lzma.compress, ".zst": zstd}


@pytest.mark.parametrize("ending", PACKERS)
def test_a_compressed_file_is_read_through_its_seams_and_fails_if_cut(tmp_path, ending):
    path, packed = tmp_path / f"a.jsonl{ending}", PACKERS[ending](lines("a", "b"))
    path.write_bytes(packed + packed)
    assert asked(path) == ["a", "b", "a", "b"]
    assert path.name.endswith(DATA_SUFFIXES)
    for damaged in (packed[:-9], lines("not packed")):
        path.write_bytes(damaged)
        with pytest.raises(StepError, match=f"cannot read {path}"):
            asked(path)


def test_a_shard_that_needs_a_missing_package_fails_the_folder(tmp_path, monkeypatch):
    write(tmp_path, {"a.jsonl": lines("a"), "b.jsonl.zst": zstd(lines("b"))})
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(StepError, match=r"b\.jsonl\.zst needs the package pyarrow"):
        asked(tmp_path)


def save(path, texts):
    rows = [{"prompt": text} for text in texts]
    if path.suffix == ".parquet":
        parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    elif path.suffix == ".arrow":
        feather.write_feather(pyarrow.Table.from_pylist(rows), path)
    else:
        cells = [["prompt"], *zip(texts)]
        contents = {
            "a.txt": "\n".join(text.replace("\n", " ") for text in texts).encode(),
            "a.jsonl": lines(*texts),
            "lines.json": lines(*texts),
            "a.json": json.dumps(rows).encode(),
            "wrapped.json": json.dumps({"data": rows}).encode(),
            "a.csv": table(cells),
            "a.tsv": table(cells, delimiter="\t"),
        }
        path.write_bytes(contents[path.name])


@pytest.mark.parametrize("long", ["x" * 250, 'a "line",\n' * 25])
@pytest.mark.parametrize(
    ("name", "place"),
    [
        *((name, ":2") for name in ("a.txt", "a.jsonl", "lines.json")),
        *((name, ":3") for name in ("a.csv", "a.tsv")),
        *((name, ", row 2") for name in ("a.json", "wrapped.json", "a.parquet", "a.arrow")),
    ],
)
def test_every_format_skips_a_row_past_the_limit(tmp_path, monkeypatch, name, place, long):
    monkeypatch.setattr(base, "MAX_ROW_CHARACTERS", 100)
    save(tmp_path / name, ["a", long, "b"])
    assert asked(tmp_path / name) == ["a", f"{place}: the row is longer than 100 characters", "b"]


def test_the_hub_and_short_cells_are_held_to_the_limit_too(tmp_path, monkeypatch, hub):
    monkeypatch.setattr(base, "MAX_ROW_CHARACTERS", 100)
    hub.push("acme/long", {"train.jsonl": lines("a", "x" * 250, "b")})
    assert asked("acme/long") == ["a", ", row 2: the row is longer than 100 characters", "b"]
    write(tmp_path, {"a.csv": b"prompt\n" + b"," * 500 + b"\nb\n"})
    assert asked(tmp_path / "a.csv") == [":2: the row is longer than 100 characters", "b"]


def test_a_json_object_past_its_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(json_files, "MAX_JSON_CHARACTERS", 50)
    save(tmp_path / "wrapped.json", ["x" * 60])
    with pytest.raises(StepError, match=r"may have 50 characters\. Save it as \.jsonl"):
        asked(tmp_path / "wrapped.json")


@pytest.mark.parametrize("indent", [None, 2])
def test_a_json_list_in_chunks_is_what_the_json_module_reads(tmp_path, monkeypatch, indent):
    monkeypatch.setattr(json_files, "_CHUNK_CHARACTERS", 5)
    path = tmp_path / "a.json"
    text = json.dumps(
        [{"a": 'é😀"]' * 9, "b": [True, None]}, -1.5e30, "x", [], 12345], indent=indent
    )
    for cut in range(1, len(text) + 1, 3):
        for given in (text[:cut] + text[cut + 1 :], text[:cut]):
            path.write_text(given)
            try:
                expected = json.loads(given)
            except ValueError:
                with pytest.raises(StepError, match=r"a\.json:\d+: "):
                    list(source_rows(str(path)))
            else:
                assert [row.value for row in source_rows(str(path))] == expected


def test_rows_under_any_key_of_a_json_file_are_found_and_others_named(tmp_path, warnings):
    document = {"test": [{"problem": "b"}], "train": [{"problem": "a"}]}
    write(tmp_path, {"a.json": json.dumps(document).encode()})
    assert asked(tmp_path / "a.json") == ["a"]
    assert "and not `test`" in warnings[0]


def test_a_list_in_a_csv_cell_is_turns_only_where_a_prompt_stands(tmp_path):
    cells = ['["a", "b"]', '[{"role": "user", "content": "c"}]', "['d', 'e']", "[1, 2]", "[f] g"]
    write(tmp_path, {"a.csv": table([["prompt"], *zip(cells)])})
    assert asked(tmp_path / "a.csv") == ["a", "b", "c", "d", "e", "[1, 2]", "[f] g"]
    write(tmp_path, {"a.csv": table([["instruction", "input"], ["Sort", '["b", "a"]']])})
    assert asked(tmp_path / "a.csv") == ['Sort\n\n["b", "a"]']


def test_a_table_of_one_column_may_have_commas_without_quotes(tmp_path, warnings):
    write(tmp_path, {"a.csv": b'prompt\na, b\n"c, d"\ne,\nf,"g\n', "b.csv": b""})
    assert asked(tmp_path) == ["a, b", "c, d", "e", 'f,"g']
    assert "empty files: b.csv" in warnings[0]
    assert "a.csv:2: the header has one column" in warnings[1]


def test_a_header_is_found_by_the_named_column_and_below_a_title(tmp_path, warnings):
    body = json.dumps({"messages": [{"role": "user", "content": "a"}]})
    write(tmp_path, {"a.csv": table([["id", "Sent"], [1, body]], delimiter=";")})
    assert asked(tmp_path / "a.csv", "sent.messages") == ["a"]
    write(tmp_path, {"a.csv": b"query,kind\nb,question\n"})
    assert (asked(tmp_path / "a.csv"), warnings) == (["b"], [])
    write(tmp_path, {"a.csv": b"```csv\nQuery,\nid,prompt\n1,c\n```\n"})
    assert asked(tmp_path / "a.csv") == ["c"]
    assert "a.csv:3: this is the header" in warnings[0]
    write(tmp_path, {"a.csv": b"prompt,Prompt\na,b\n"})
    with pytest.raises(StepError, match="two columns are `prompt`"):
        asked(tmp_path / "a.csv")


@pytest.mark.parametrize(
    ("texts", "is_certain"),
    [
        (['"Open at the start', "second", 'a pipe of 12"', "fourth"], False),
        (['"Never closed', "second"], False),
        (['"A saying"', "second"], False),
        (['"Hello" she said', "second"], True),
        (['"A saying"', 'what is "it"?'], True),
    ],
)
def test_a_tsv_file_without_quoting_keeps_its_rows_and_quotes(
    tmp_path, warnings, texts, is_certain
):
    (tmp_path / "a.tsv").write_text("id\tprompt\n" + "".join(f"1\t{text}\n" for text in texts))
    assert asked(tmp_path / "a.tsv") == texts
    assert bool(warnings) != is_certain


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_a_tsv_file_with_quoting_is_read_as_written_or_warned_of(tmp_path, warnings, quoting):
    draw, pieces = random.Random(0), ["a", " b", '"', "\n", "\n\t", "\t", ","]
    right = 0
    for _ in range(200):
        texts = ["x" + "".join(draw.choices(pieces, k=4)) for _ in range(4)]
        rows = [["id", "prompt"], *enumerate(texts)]
        write(tmp_path, {"a.tsv": table(rows, delimiter="\t", quoting=quoting)})
        warnings.clear()
        found = [(row.value or {}).get("prompt") for row in source_rows(str(tmp_path / "a.tsv"))]
        assert found == texts or warnings
        right += found == texts
    assert right >= 195


def test_a_folder_gives_each_shard_once_through_links_and_loops(tmp_path, warnings):
    files = {"in/0.jsonl": lines("a"), "in/z/1.jsonl.zst": zstd(lines("d")), "x.jsonl": lines("b")}
    write(tmp_path, files | {"more/2.jsonl": lines("c")})
    links = {"in/1.jsonl": "../x.jsonl", "in/more": "../more", "in/also": "z", "in/up": ".."}
    for name, target in (links | {"more/back": "../in"}).items():
        (tmp_path / name).symlink_to(target)
    assert (asked(tmp_path / "in"), warnings) == (["a", "b", "c", "d"], [])
    (tmp_path / "in/-latest.jsonl").symlink_to("0.jsonl")
    (tmp_path / "in/gone.jsonl").symlink_to("nowhere")
    (tmp_path / "in/self").symlink_to("self")
    assert asked(tmp_path / "in") == ["a", "b", "c", "d"]
    assert "gone.jsonl, self" in warnings[0]
    assert "-latest.jsonl" in warnings[1]


def test_a_folder_leaves_out_stray_files_and_names_them(tmp_path, warnings, capsys):
    usual = {"README.md": b"x", "requirements.txt": b"numpy", "make.py": b"", "a.png": b""}
    strays = {"train_config.json": b'{"input": "x"}', "stats.csv": b"a,b\n1,2", "notes.txt": b"x"}
    strays |= {f"{number}.json": b'{"rows": 1}' for number in (1, 2)}
    write(tmp_path, {"a.jsonl": lines("a"), "b.csv": b"prompt\nb", **usual})
    assert (asked(tmp_path), warnings) == (["a", "b"], [])
    assert "README.md, make.py, requirements.txt" in capsys.readouterr().out
    write(tmp_path, {"c.jsonl.lz4": b"", **strays})
    assert asked(tmp_path) == ["a", "b"]
    assert "cannot be read: c.jsonl.lz4" in warnings[0]
    assert "prompts: 1.json, 2.json, notes.txt, stats.csv, train_config.json" in warnings[1]


def test_a_damaged_shard_is_no_stray_file(tmp_path):
    write(tmp_path, {"a.jsonl": lines("a"), "b.json": b'[{"prompt": "b"'})
    with pytest.raises(StepError, match=r"b\.json:1: not valid JSON"):
        asked(tmp_path)
    write(tmp_path, {"b.json": b"version https://git-lfs.example/spec/v1\n"})
    with pytest.raises(StepError, match="git lfs pull"):
        asked(tmp_path)


def test_only_a_file_of_no_split_is_warned_of_when_train_is_chosen(tmp_path, warnings):
    write(tmp_path, {f"{name}.jsonl": lines(name) for name in ("train", "test", "extra")})
    assert asked(tmp_path) == ["train"]
    assert warnings == [f"{tmp_path}: left out files without `train` in their path: extra.jsonl"]


def test_a_set_that_datasets_saved_to_disk_is_read_without_its_caches(tmp_path, warnings):
    from datasets import Dataset, DatasetDict, load_from_disk

    splits = {name: Dataset.from_dict({"prompt": [name, "b"]}) for name in ("train", "test")}
    DatasetDict(splits).save_to_disk(tmp_path, num_shards={"train": 2, "test": 1})
    load_from_disk(tmp_path).map(lambda row: {"prompt": "changed"})
    assert list(tmp_path.glob("train/cache-*.arrow"))
    assert (asked(tmp_path), asked(tmp_path, split="test")) == (["train", "b"], ["test", "b"])
    assert warnings == []
