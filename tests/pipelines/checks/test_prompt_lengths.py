"""The dry run's sample of local prompts: the disk that they take, and limits below them."""

import gzip
import json
import subprocess
import sys

import pyarrow
import pytest
from pyarrow import parquet

from common.prompts.lengths import estimate_tokens
from tests.support.commands import ROOT
from tests.support.recipes import EAGLE3, checkpoint, dry_run, not_checked

# Common words are a token each, in any tokenizer.
WORDS = "this will take some time when they come back here "
TOKEN_GB = 4 * 4096 * 2 / 1e9


def row(tokens, system=0, number=0):
    messages = [{"role": "user", "content": f"{number} " + WORDS * (tokens // 10)}]
    if system:
        messages.insert(0, {"role": "system", "content": WORDS * (system // 10)})
    return {"messages": messages}


def save(path, rows):
    path.parent.mkdir(exist_ok=True)
    text = "".join(json.dumps(each) + "\n" for each in rows)
    if path.suffix == ".parquet":
        parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    elif path.suffix == ".gz":
        path.write_bytes(gzip.compress(text.encode()))
    elif path.suffix == ".json":
        path.write_text(json.dumps(rows, indent=1))
    else:
        path.write_text(text)
    return str(path)


@pytest.fixture
def check(tmp_path):
    model = checkpoint(tmp_path / "model", {"tokenizer_config.json": {"chat_template": "x"}})

    def run(data, *overrides, **variables):
        variables = {"hf_model": str(model), "data": data, "max_tokens": 100} | variables
        listed = "".join(f"    {name}: {json.dumps(value)}\n" for name, value in variables.items())
        return dry_run(tmp_path, EAGLE3.partition("    hf_model")[0] + listed, *overrides)

    return run


def disk(said):
    return next(each for each in said["estimates"] if each["what"] == "disk")


def tokens(said):
    return disk(said)["gb"] / TOKEN_GB


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.parquet"])
def test_the_disk_follows_the_length_and_the_number_of_the_prompts(check, tmp_path, name):
    said = check(save(tmp_path / name, [row(2900, number=n) for n in range(300)]))
    assert tokens(said) == pytest.approx(300 * 3000, rel=0.1)
    assert said["findings"] == []


def test_a_sorted_file_is_sampled_all_over_unless_only_its_first_rows_are_used(check, tmp_path):
    data = save(tmp_path / "a.jsonl", [row(100)] * 2000 + [row(2000)] * 1000)
    assert tokens(check(data)) == pytest.approx(2000 * 210 + 1000 * 2110, rel=0.1)
    assert tokens(check(data, num_samples=500)) == pytest.approx(500 * 210, rel=0.1)


def test_a_few_shards_stand_for_a_folder(check, tmp_path):
    for number in range(40):
        save(tmp_path / f"in/{number:02}.jsonl.gz", [row(100 + 900 * (number >= 20))] * 5)
    assert tokens(check(str(tmp_path / "in"))) == pytest.approx(100 * 210 + 100 * 1110, rel=0.05)


def test_a_shared_system_prompt_counts_once_in_each_part(check, tmp_path):
    data = save(tmp_path / "a.jsonl", [row(100, 2000, n) for n in range(64)])
    said = check(data)
    assert tokens(said) == pytest.approx(64 * 215 + 4 * 2000, rel=0.05)
    assert "2,000 are shared, and stored once in 16 samples" in disk(said)["assumptions"]
    data = save(tmp_path / "a.jsonl", [row(100, 2000 + 10 * n) for n in range(64)])
    assert tokens(check(data)) == pytest.approx(64 * (215 + 2315), rel=0.05)


def test_a_mix_is_weighed_by_its_shares(check, tmp_path):
    short = save(tmp_path / "short.jsonl", [row(100)] * 400)
    long = save(tmp_path / "long.jsonl", [{"sent": row(2000)}] * 400)
    mix = [{"source": short, "weight": 3}, {"source": long, "column": "sent.messages"}]
    said = check(mix, num_samples=400)
    assert tokens(said) == pytest.approx(300 * 210 + 100 * 2110, rel=0.03)
    said = check([*mix, {"source": "acme/prompts", "count": 1000}], num_samples=1400)
    assert tokens(said) == pytest.approx(300 * 210 + 100 * 2110 + 1000 * 356, rel=0.03)
    assert check(mix, num_samples=400, max_seq_len=1024)["findings"] == []
    mix[1]["weight"] = 9
    [finding] = check(mix, num_samples=400, max_seq_len=1024)["findings"]
    assert "after 75% of the prompts" in finding["message"]


def test_a_limit_below_most_prompts_is_one_finding_at_its_line(check, tmp_path):
    data = save(tmp_path / "a.jsonl", [row(100, 2800)] * 20)
    [finding] = check(data, max_seq_len=2048)["findings"]
    assert (finding["code"], finding["line"]) == ("prompts-too-long", 8)
    assert "raise it to 3072" in finding["fix"]
    assert check(data, max_seq_len=3072)["findings"] == []


@pytest.mark.parametrize(
    "option", ["task_1.args.max-seq-len", "task_2.args.training.training_seq_len"]
)
def test_a_later_task_s_own_limit_is_compared_with_the_prompts_too(check, tmp_path, option):
    said = check(save(tmp_path / "a.jsonl", [row(2900)] * 5), f"pipeline.{option}=2048")
    [finding] = [each for each in said["findings"] if each["code"] == "prompts-too-long"]
    assert finding["message"].startswith(option[:6])


def test_the_benchmark_s_own_prompts_are_sampled(check, tmp_path):
    said = check("acme/prompts", bench_data=save(tmp_path / "a.jsonl", [row(5000)] * 5))
    [finding] = said["findings"]
    assert finding["message"].startswith("task_3 keeps 4,096 tokens")


def test_a_source_with_no_usable_row_is_a_finding_that_a_column_cures(check, tmp_path):
    data = save(tmp_path / "a.jsonl", [{"ask": "Why?"}] * 5)
    [finding] = check(data, bench_data="acme/prompts")["findings"]
    assert (finding["code"], finding["line"]) == ("bad-data", 6)
    assert "a.jsonl:1: no prompt" in finding["message"]
    assert check(data, column="ask", bench_data="acme/prompts")["findings"] == []


def test_what_cannot_be_sampled_within_bounds_is_listed_as_not_checked(
    check, tmp_path, monkeypatch
):
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(b" " * 2**23))
    said = check(str(tmp_path / "a.jsonl.gz"))
    assert (said["findings"], "a.jsonl.gz" in not_checked(said)) == ([], True)
    monkeypatch.setattr("pipelines.checks.prompt_sample.find_spec", lambda name: None)
    assert "needs pyarrow" in not_checked(check(save(tmp_path / "a.parquet", [row(10)])))


def test_parquet_is_sampled_without_numpy_in_the_launcher(check, tmp_path):
    check(save(tmp_path / "a.parquet", [row(5000)]))
    words = ["--yaml", str(tmp_path / "recipe.yaml"), "--dryrun", "--strict"]
    program = f"import sys, pipelines.cli as c; print(c.main({words}), 'numpy' in sys.modules)"
    done = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)
    assert "prompts-too-long" in done.stdout + done.stderr
    assert done.stdout.endswith("2 False\n")


@pytest.mark.network
def test_the_estimate_is_near_a_real_tokenizer_on_prose_and_code():
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    for name in ("docs/data.md", "common/prompts/messages.py"):
        text = (ROOT / name).read_text()[:8000]
        assert estimate_tokens(text) == pytest.approx(len(tokenizer.encode(text)), rel=0.25)


def test_each_source_of_a_mix_must_exist(check, tmp_path):
    check([save(tmp_path / "a.jsonl", [row(10)]), str(tmp_path / "gone.jsonl")])
    said = dry_run(tmp_path, (tmp_path / "recipe.yaml").read_text(), executor="local")
    missing = [each["message"] for each in said["findings"] if each["code"] == "missing-input"]
    assert missing == [f"{tmp_path}/gone.jsonl does not exist"]
