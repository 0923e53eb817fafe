"""Rows in the shapes of public data sets and request logs. Their text is our own."""

import contextlib
import copy
import itertools
import json

import pytest

from common.errors import BrokenRowError
from common.prompts.media import read_media
from common.prompts.messages import parse_row

ASKED = {"role": "user", "content": "Why?"}


@pytest.mark.parametrize(
    "answer",
    [
        {"content": "So.", "reasoning_content": "Hm."},
        {"content": "So.", "reasoning": "Hm.", "reasoning_content": None},
        {"content": "So.", "thinking": "Hm."},
        {"content": [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "So."}]},
        {"content": [{"type": "reasoning", "text": "Hm."}, {"type": "text", "text": "So."}]},
        {"content": [{"type": "thinking", "thinking": [{"text": "Hm."}]}, {"text": "So."}]},
    ],
)
def test_reasoning_is_read_under_each_of_its_names(answer):
    messages = parse_row({"messages": [ASKED, {"role": "assistant", **answer}]}).messages
    assert messages == [ASKED, {"role": "assistant", "content": "So.", "reasoning_content": "Hm."}]


def user(text):
    return {"role": "user", "content": text}


def answer(text="", **more):
    return {"role": "assistant", "content": text, **more}


SYSTEM = {"role": "system", "content": "Be brief."}
LONG = "A sentence of some length, which is surely more than a label."
PLAIN = [ASKED, answer("So.")]
SHARE_GPT = [{"from": "human", "value": "Why?"}, {"from": "gpt", "value": "So."}]
SHAPES = {
    "UltraChat 200k": ({"prompt": "Why?", "prompt_id": "f0e3", "messages": PLAIN}, PLAIN),
    "ShareGPT": ({"id": "x_0", "conversations": SHARE_GPT, "source": LONG}, PLAIN),
    "Magpie": (
        {"instruction": "Why?", "response": "So.", "conversations": SHARE_GPT, "intent": LONG}
        | {"knowledge": LONG, "quality_explanation": LONG, "gen_input_configs": {"a": LONG}},
        PLAIN,
    ),
    "Llama-Nemotron": (
        {"input": [ASKED], "output": "So.", "reasoning": "off", "system_prompt": "Be brief."},
        [SYSTEM, *PLAIN],
    ),
    "OpenHermes": (
        {"conversations": [{"from": "system", "value": "Be brief.", "weight": None}, *SHARE_GPT]}
        | {"system_prompt": "Be brief.", "topic": LONG, "custom_instruction": False},
        [SYSTEM, *PLAIN],
    ),
    "OpenOrca": (
        {"id": "t0.1", "system_prompt": "Be brief.", "question": "Why?", "response": "So."},
        [SYSTEM, *PLAIN],
    ),
    "WildChat": (
        {"conversation": [m | {"language": "English", "toxic": False} for m in PLAIN], "turn": 1}
        | {"header": {"user-agent": LONG}, "openai_moderation": [{"flagged": False}]},
        PLAIN,
    ),
    "MATH": ({"problem": "Why?", "answer": "4", "solution": "So.", "level": "Level 1"}, PLAIN),
    "GSM8K": ({"question": "Why?", "answer": "So."}, PLAIN),
    "FLAN": ({"inputs": "Why?", "targets": "So."}, PLAIN),
    "TRL": ({"prompt": [ASKED], "completion": [answer("So.")]}, PLAIN),
    "pairs": ({"conversation": [{"input": "Why?", "output": "So."}]}, PLAIN),
    "a list for each field": (
        {"conversations": {"from": ["human", "gpt"], "value": ["Why?", "So."]}},
        PLAIN,
    ),
    "a conversation's object": ({"conversation": {"id": 1, "messages": PLAIN}}, PLAIN),
    "a proxy's log": ({"query": "api-version=1", "body": {"messages": PLAIN}}, PLAIN),
    "any name": ({"exchange": PLAIN, "id": 3}, PLAIN),
    "pandas' cell": ({"messages": repr(PLAIN)}, PLAIN),
    "JSON in a cell": ({"prompt": json.dumps(PLAIN)}, PLAIN),
    "Spec-Bench": (
        {"turns": ["A", "B"], "reference": [LONG], "category": "qa"},
        [user("A"), answer(), user("B"), answer()],
    ),
    "Dolly": ({"instruction": "A", "context": "B", "response": "C"}, [user("A\n\nB"), answer("C")]),
    "SQuAD": ({"question": "B", "context": "A", "title": LONG}, [user("A\n\nB"), answer()]),
    "retrieved": ({"query": "C", "contexts": ["A", "B"]}, [user("A\n\nB\n\nC"), answer()]),
    "prompt and input": ({"prompt": "A", "input": "B"}, [user("A\n\nB"), answer()]),
    "a context that is in the prompt": ({"prompt": "A B", "context": "B"}, [user("A B"), answer()]),
    "LongBench": (
        {"input": "B", "context": "A", "answers": ["C"], "length": 2},
        [user("A\n\nB"), answer()],
    ),
    "LongBench with no question": (
        {"input": "", "context": "A", "answers": ["C"], "length": 2},
        [user("A"), answer()],
    ),
    "LongBench v2": (
        {"question": "Q", "context": "C", "choice_A": "x", "choice_B": "y", "answer": "B"},
        [user("C\n\nQ\n\nA. x\nB. y"), answer("B")],
    ),
    "MMLU": (
        {"question": "Q", "choices": ["x", "y"], "answer": 1},
        [user("Q\n\nA. x\nB. y"), answer()],
    ),
    "Alpaca's history": (
        {"instruction": "C", "input": "", "history": [["A", "B"]], "system": "Be brief."},
        [SYSTEM, user("A"), answer("B"), user("C"), answer()],
    ),
    "OpenAI batch": (
        {"custom_id": "1", "url": "/v1/chat/completions", "body": {"messages": [SYSTEM, ASKED]}},
        [SYSTEM, ASKED, answer()],
    ),
    "request log": (
        {"request": {"messages": [ASKED]}, "response": {"choices": [{"message": answer("So.")}]}},
        PLAIN,
    ),
    "LiteLLM's database": (
        {"messages": "{}", "proxy_server_request": json.dumps({"messages": [ASKED]})}
        | {"response": json.dumps({"choices": [{"message": answer("So.")}]})},
        PLAIN,
    ),
    "Responses": ({"instructions": "Be brief.", "input": "Why?"}, [SYSTEM, ASKED, answer()]),
    "Gemini": (
        {"contents": [{"role": "user", "parts": [{"text": "Why?"}]}]}
        | {"systemInstruction": {"parts": [{"text": "Be brief."}]}},
        [SYSTEM, ASKED, answer()],
    ),
}


@pytest.mark.parametrize("name", SHAPES)
def test_a_usual_shape_is_read_whole_and_without_a_remark(name):
    row, messages = SHAPES[name]
    before = copy.deepcopy(row)
    parsed = parse_row(row)
    assert (parsed.messages, parsed.remarks, row) == (messages, (), before)


SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "weather", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": FUNCTION}]
CALL = {"type": "function", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}
ARGUMENTS = '{"city": "Oslo"}'
ANTHROPIC = {
    "system": [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}],
    "tools": [{"name": "weather", "input_schema": SCHEMA}],
    "messages": [
        ASKED,
        answer(
            [
                {"type": "thinking", "thinking": "Hm.", "signature": "x"},
                {"type": "tool_use", "id": "c1", "name": "weather", "input": {"city": "Oslo"}},
            ]
        ),
        user([{"type": "tool_result", "tool_use_id": "c1", "content": [{"text": "Rain"}]}]),
    ],
}
RESPONSES = {
    "instructions": "Be brief.",
    "tools": [{"type": "function", **FUNCTION}],
    "input": [
        {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Why?"}]},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]},
        {"type": "function_call", "call_id": "c1", "name": "weather", "arguments": ARGUMENTS},
        {"type": "function_call_output", "call_id": "c1", "output": "Rain"},
    ],
}
WITH_A_CALL = [
    SYSTEM | {"tools": TOOLS},
    ASKED,
    answer(reasoning_content="Hm.", tool_calls=[{"id": "c1", **CALL}]),
    {"role": "tool", "content": "Rain", "tool_call_id": "c1"},
    answer(),
]


@pytest.mark.parametrize(
    "row",
    [
        ANTHROPIC,
        {"custom_id": "1", "params": ANTHROPIC},
        RESPONSES,
        {"messages": [SYSTEM, *WITH_A_CALL[1:4]], "model_parameters": {"tools": TOOLS}},
        {"messages": [SYSTEM, *WITH_A_CALL[1:4]], "metadata": json.dumps({"tools": TOOLS})},
    ],
)
def test_each_api_gives_the_same_conversation_with_tools(row):
    parsed = parse_row(row)
    assert (parsed.messages, parsed.remarks) == (WITH_A_CALL, ())


def test_xlam_and_glaive_rows_get_real_tools_and_calls():
    listed = [{"name": "weather", "parameters": {"city": {"type": "str"}}}]
    xlam = {"query": "Why?", "tools": json.dumps(listed), "answers": json.dumps([CALL["function"]])}
    assert parse_row(xlam).messages == [ASKED | {"tools": TOOLS}, answer(tool_calls=[CALL])]
    glaive = {
        "system": f"SYSTEM: Be brief.\n{json.dumps(FUNCTION, indent=4)}\n\n",
        "chat": "USER: Why?\n\n\n"
        f"""ASSISTANT: <functioncall> {{"name": "weather", "arguments": '{ARGUMENTS}'}} """
        "<|endoftext|>\n\n\nFUNCTION RESPONSE: Rain\n\n\nASSISTANT: So. <|endoftext|>\n",
    }
    assert parse_row(glaive).messages == [
        SYSTEM | {"tools": TOOLS},
        ASKED,
        answer(tool_calls=[CALL]),
        {"role": "tool", "content": "Rain"},
        answer("So."),
    ]


def test_an_image_of_anthropic_becomes_a_data_uri():
    image = {"type": "image", "source": {"type": "base64", "media_type": "x/y", "data": "QUJD"}}
    [part] = parse_row({"messages": [user([image])]}).messages[0]["content"]
    assert read_media(part) == b"ABC"


def test_tools_lose_the_nulls_with_which_a_table_pads_them():
    import pyarrow

    other = {"name": "add", "parameters": {"type": "object", "properties": {"a": {"type": "x"}}}}
    table = pyarrow.Table.from_pylist([{"prompt": "a", "tools": [f]} for f in (FUNCTION, other)])
    assert parse_row(table.to_pylist()[0]).messages[0]["tools"] == TOOLS


BODY = {"messages": [ASKED], "system": "Be brief.", "tools": TOOLS, "temperature": 0.5}


@pytest.mark.parametrize(
    ("row", "column"),
    [
        ({"log": {"call": BODY}}, "log.call.messages"),
        ({"log": json.dumps({"call": json.dumps(BODY)})}, "Log.Call.Messages"),
        ({"log": BODY}, "log"),
        ({"calls": [BODY]}, "calls.0.messages"),
        ({f"log.{name}": value for name, value in BODY.items()}, "log.messages"),
        ({"log": BODY | {"messages": [user("No")], "ask": "Why?"}}, "log.ask"),
    ],
)
def test_a_named_column_may_be_nested_and_has_its_request_beside_it(row, column, monkeypatch):
    monkeypatch.setattr("common.prompts.messages.request_of", lambda fields: fields["temperature"])
    parsed = parse_row(row | {"prompt": LONG, "category": "x", "temperature": 2}, column)
    assert parsed.messages == [SYSTEM | {"tools": TOOLS}, ASKED, answer()]
    assert (parsed.request, parsed.category, parsed.remarks) == (0.5, "x", ())


@pytest.mark.parametrize(
    ("row", "column", "words"),
    [
        ({"prompt": "A", "background": LONG}, None, "`background` holds text that is not used"),
        ({"prompt": "A", "background": "这是一段很长的背景文字" * 3}, None, "`background` holds"),
        ({"prompt": "A", "body": {"messages": PLAIN}}, None, "`body` holds"),
        ({"input": "A", "previous_response_id": "r1"}, None, "are not in the row"),
        ({"problem": LONG, "params": {"input": "A"}}, None, "`problem` holds"),
        ({"chat": "general", "query": "A"}, None, "`chat` holds"),
        ({"prompt": "A", "text": "B"}, None, "`text` holds"),
        ({"messages": PLAIN, "context": "B"}, None, "`context` holds"),
        ({"question": "A", "context": {"sentences": [["B"]]}}, None, "`context` holds"),
        ({"question": "A", "context": "B"}, "question", "`context` holds"),
        ({"messages": [SYSTEM, ASKED], "system": "Other."}, None, "`system` holds"),
        ({"instruction": "A", "question": "B"}, None, "are joined into one user turn"),
        ({"id": "1", "data": ["A", "B"]}, None, "read as user and assistant in turn"),
        ({"prompt": '[{"role": "user", "content": "cut'}, None, "not valid JSON"),
        ({"input": "A", "tools": [{"type": "web_search"}]}, None, "built into a provider's API"),
        ({"prompt": "A... (litellm_truncated 9 chars)"}, None, "LiteLLM cut"),
        ({"prompt": "A", "category": "Caf\udce9"}, None, "`category` is not valid Unicode"),
    ],
)
def test_what_is_left_out_or_guessed_gets_a_remark(row, column, words):
    parsed = parse_row(row, column)
    [remark] = parsed.remarks
    assert words in remark
    assert parsed.category.encode() in (b"", b"Caf?")


@pytest.mark.parametrize(
    ("row", "column", "words"),
    [
        ({"conversation_a": PLAIN, "conversation_b": PLAIN}, None, "choose one with `column`"),
        ({"text": LONG}, None, "found 'text'; name another with `column`"),
        ({"instruction": "", "input": "A"}, None, "`instruction` is empty"),
        (ASKED, None, "looks like one message"),
        ({"body": {"input": "A"}}, "body.messages", "missing or empty; body has 'input'"),
        ({"body": "{cut"}, "body.messages", "`body` must be an object"),
        ({"messages": "['A' 'B']"}, None, "a list written as JSON"),
        ({"turns": ["A", "FULL BENCHMARK DATA SHOULD BE FETCHED FROM THE SOURCE"]}, None, "SPEED"),
        ({"messages": [user("redacted-by-litellm")]}, None, "LiteLLM logged no text"),
    ],
)
def test_a_row_that_is_ambiguous_or_has_no_text_is_refused_with_its_cause(row, column, words):
    with pytest.raises(BrokenRowError, match=words):
        parse_row(row, column)


def places(value):
    """Each container within `value`, with each of its keys."""
    keys = []
    if isinstance(value, dict):
        keys = list(value)
    elif isinstance(value, list):
        keys = range(len(value))
    for key in keys:
        yield value, key
        yield from places(value[key])


def test_a_row_with_any_one_value_replaced_is_read_or_refused():
    odd = [None, 7, float("nan"), "", "\udce9", "[", b"x", [], [[]], ["x"], [{}], {"x": 1}, PLAIN]
    for whole in (ANTHROPIC, RESPONSES, *(row for row, _ in SHAPES.values())):
        row = json.loads(json.dumps(whole))
        for (container, key), value in itertools.product(list(places(row)), odd):
            kept, container[key] = container[key], value
            with contextlib.suppress(BrokenRowError):
                parsed = parse_row(row)
                assert json.dumps([parsed.messages, parsed.remarks], ensure_ascii=False).encode()
            container[key] = kept
