"""A logged request is answered with its own settings, unless the recipe sets them."""

import json
import math
from collections import Counter

import pytest

from common.engines.server import client
from common.errors import BrokenRowError
from common.formats.parts import PartFolder
from common.prompts.request import MAX_DEPTH, request_of
from pipelines.checks.review import destination_of, review_file
from pipelines.recipe.nodes import to_yaml
from tests.support.commands import BENCH, QUERY, conversations, run_step
from tests.support.recipes import EAGLE3
from tests.support.stand_in_server import answer_to
from tests.support.tiny import save_tiny_model, write_jsonl
from tests.support.tool_template import TEMPLATE, TOOLS

SCHEMA = {"type": "object", "properties": {"a": {"type": "boolean"}}, "required": ["a"]}
FORMAT = {"type": "json_schema", "json_schema": {"name": "response", "schema": SCHEMA}}
NAMED = {"type": "function", "function": {"name": "f"}}


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"temperature": "0.7", "top_p": 1}, {"temperature": 0.7, "top_p": 1}),
        ({"temperature": "0,7", "top_p": "N/A"}, {"temperature": 0.7}),
        ({"max_tokens": 9.0, "temperature": math.nan, "top_p": "null"}, {"max_tokens": 9}),
        ({"max_tokens": 9, "max_completion_tokens": "5"}, {"max_tokens": 5}),
        ({"max_tokens": -1, "model": "owl"}, {}),
        ({"tool_choice": {"type": "any"}}, {"tool_choice": "required"}),
        ({"tool_choice": {"type": "tool", "name": "f"}}, {"tool_choice": NAMED}),
        ({"tool_choice": json.dumps(NAMED)}, {"tool_choice": NAMED}),
        ({"response_format": json.dumps(FORMAT)}, {"response_format": FORMAT}),
        (
            {"response_format": {"type": "json_schema", "schema": SCHEMA}},
            {"response_format": FORMAT},
        ),
        (
            {"response_format": {"type": "json_object", "json_schema": None}},
            {"response_format": {"type": "json_object"}},
        ),
    ],
)
def test_settings_are_read_as_logs_and_tables_write_them(fields, expected):
    assert request_of(fields) == expected


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("temperature", value) for value in ("hot", -1, 21.5, True, math.inf, [1])),
        *(("max_tokens", value) for value in (0, 1.5, "many", "1e999", "1,000")),
        *(("tool_choice", value) for value in ("f", {"type": "function"}, {"type": []}, 3)),
        *(("response_format", value) for value in ("yaml", {"type": "json_schema"}, b"x")),
        ("response_format", "[" * 100_000),
        ("response_format", "[" * (MAX_DEPTH + 2) + "]" * (MAX_DEPTH + 2)),
    ],
    ids=lambda value: f"{value!s:.20}",
)
def test_a_bad_setting_breaks_its_row_and_is_named(name, value):
    with pytest.raises(BrokenRowError, match=f"`{name}`"):
        request_of({name: value})


@pytest.fixture
def query(tmp_path, tiny_model):
    """Gives the token ids of each conversation's answers, and the counts."""
    saved = []

    def query(rows, *words, script=QUERY, model=tiny_model):
        saved.append(tmp_path / f"out{len(saved)}")
        data = write_jsonl(tmp_path / "p.jsonl", rows)
        run_step(script, "--model", model, "--", "--data", data, "--save", saved[-1], *words)
        samples = [each["samples"][-1] for each in conversations(saved[-1])]
        answers = [
            [token for token, bit in zip(s["input_ids"], s["loss_mask"], strict=True) if bit]
            for s in samples
        ]
        folder = PartFolder.open(saved[-1], "conversations")
        return answers, Counter(folder.counts(folder.published()))

    return query


def test_a_row_gets_the_answer_that_the_same_options_give_unless_those_are_set(query):
    plain = [{"prompt": "Say a"}, {"prompt": "Say b"}]
    logged = [plain[0] | {"temperature": 1.5, "top_p": 0.9, "max_tokens": 9}, plain[1]]
    sampled, _ = query(plain, "--temperature", 1.5, "--top-p", 0.9, "--max-tokens", 9)
    options = ("--temperature", 0, "--max-tokens", 6)
    greedy, _ = query(plain, *options)
    assert sampled[0][:6] != greedy[0]
    answers, counts = query(logged, *options, "--unless-logged", "temperature,max_tokens")
    assert answers == [sampled[0], greedy[1]]
    assert (counts["answers_cut_short"], counts["supervised_tokens_cut_short"]) == (2, 6)
    assert query(logged, *options)[0] == greedy


def test_what_transformers_cannot_honour_is_counted(query, tmp_path):
    rows = [
        {"turns": ["Say a", "Again"], "response_format": FORMAT, "max_tokens": 3},
        {"prompt": "Say b", "response_format": {"type": "text"}, "max_tokens": 3},
        {"prompt": "Say c", "tools": TOOLS, "tool_choice": "required", "max_tokens": 3},
        {"prompt": "Say d", "tools": TOOLS, "tool_choice": "none", "max_tokens": 3},
        {"prompt": "Say " + "e" * 95, "max_tokens": 400},
    ]
    model = save_tiny_model(tmp_path / "model", TEMPLATE)

    def missed(*words):
        _, counts = query(rows, "--max-total-length", 120, *words, model=model)
        ending = "_not_honoured"
        return {name.removesuffix(ending): n for name, n in counts.items() if ending in name}

    assert missed() == {"response_format": 1, "tool_choice": 1, "max_tokens": 1}
    assert missed("--tool-choice", "auto", "--response-format", "text", "--max-tokens", 3) == {}


def test_a_format_that_the_server_refuses_is_left_out_and_counted(
    query, stand_ins, monkeypatch, capsys
):
    monkeypatch.setattr(client, "_FIRST_PAUSE_SECONDS", 0.0005)
    stand_ins.misbehave(status={"2": 400})
    row = {"turns": ["Say a", "Again"], "response_format": FORMAT, "temperature": 0.5}
    _, counts = query([row, row], "--batch-size", 1, script="common/vllm/query.sh")
    sent = [(body["temperature"], body.get("response_format")) for body in stand_ins.noted("body")]
    assert sent == [(0.5, None), (0.5, FORMAT), (0.5, None), (0.5, None), (0.5, FORMAT)]
    assert (counts["answers"], counts["response_format_not_honoured"]) == (4, 1)
    assert "refuses a request's response_format (HTTP 400: not now)" in capsys.readouterr().out


def test_sglang_gets_a_forced_call_as_a_chat_with_our_token_ids(query, stand_ins, tmp_path):
    model = save_tiny_model(tmp_path / "model", TEMPLATE)
    row = {"prompt": "Say a", "tools": TOOLS, "tool_choice": NAMED, "max_tokens": 40}
    answers, counts = query([row], script="common/sglang/query.sh", model=model)
    [body] = stand_ins.noted("body")
    assert (body["tool_choice"], body["tools"]) == (NAMED, TOOLS)
    assert (answers, counts["tool_choice_not_honoured"]) == ([answer_to(body["input_ids"], 40)], 0)


def test_the_benchmark_measures_a_row_with_its_settings_up_to_its_own_limit(
    tiny_model, tmp_path, capsys
):
    rows = [
        {"prompt": "Say a", "max_tokens": 3},
        {"prompt": "Say b", "max_tokens": 400, "temperature": 0.01},
    ]
    run_step(
        BENCH,
        *("--model", tiny_model, "--data", write_jsonl(tmp_path / "p.jsonl", rows)),
        *("--save-dir", tmp_path / "out", "--speculative-algorithm", "none", "--search", "false"),
        *("--output-length", 7, "--unless-logged", "max_tokens"),
    )
    results = json.loads((tmp_path / "out/results.json").read_text())
    assert results["methods"]["none"]["tokens"] == 3 + 7
    assert "measured at their own temperature" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("overrides", "in_query", "in_bench"),
    [
        ([], set(), set()),
        (["global_vars.temperature=0"], {"temperature"}, {"temperature"}),
        (["global_vars.unless_logged.temperature=0.6"], set(), set()),
        (["task_0.args.max_tokens=2048"], {"max_tokens"}, {"max_tokens"}),
        (
            ["task_3.args.output-length=9", "task_0.args.top-p=1"],
            {"top_p"},
            {"top_p", "max_tokens"},
        ),
    ],
)
def test_a_template_sets_nothing_even_once_it_is_merged_into_the_recipe(
    tmp_path, overrides, in_query, in_bench
):
    file = tmp_path / "recipe.yaml"
    file.write_text(EAGLE3)
    for words in ([f"pipeline.{each}" for each in overrides], []):
        plan = review_file(str(file), words, None, lambda r: destination_of(r, "local")).plan
        assert plan.tasks[0].options.fixed_settings == in_query
        assert plan.tasks[3].options.fixed_settings == in_bench
        file.write_text(to_yaml(plan.recipe.layers.root))
