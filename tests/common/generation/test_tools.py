"""Tools, and the calls that the target makes."""

import json

import pytest

from common.engines.protocol import Answer
from common.errors import BrokenRowError, StepError
from common.generation.turns import Rounds
from common.prompts.messages import to_messages
from common.prompts.prompt_set import Prompt, Rejects
from common.targets.chat import Chat
from common.targets.target import Target
from common.targets.tool_calls import find_calls, same_calls
from tests.support.commands import DUMP, QUERY, conversations, run_step
from tests.support.tiny import END, save_tiny_model, write_jsonl

TEMPLATE = (
    "{% if tools %}<|start|>tools\n{{ tools[0].function.name }}<|end|>\n{% endif %}"
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}"
    "{% for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}"
    "<|end|>\n{% endfor %}{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
ARGUMENTS = {"city": "New York", "days": 2}
FUNCTION = {"name": "weather", "arguments": ARGUMENTS}
CALL = f"<tool_call>{json.dumps(FUNCTION)}</tool_call>"
RECORDED = {"id": "1", "function": {"name": "weather", "arguments": json.dumps(ARGUMENTS)}}
ROW = {
    "tools": [{"type": "function", "function": {"name": "weather", "parameters": {}}}],
    "messages": [
        {"role": "user", "content": "Rain?"},
        {"role": "assistant", "content": None, "tool_calls": [RECORDED]},
        {"role": "tool", "tool_call_id": "1", "content": "dry"},
        {"role": "assistant", "content": "No."},
    ],
}
SHAREGPT = {
    "tools": json.dumps([{"name": "weather", "parameters": {}}]),
    "conversations": [
        {"from": "human", "value": "Rain?"},
        {"from": "function_call", "value": json.dumps(FUNCTION)},
        {"from": "observation", "value": "dry"},
    ],
}
NOTATIONS = [
    CALL,
    '<|python_tag|>{"name": "weather", "parameters": {"days": 2, "city": "New York"}}',
    "<tool_call>\n<function=weather>\n<parameter=city>\nNew York\n</parameter>\n"
    "<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>",
    '<minimax:tool_call><invoke name="weather"><parameter name="city">New York</parameter>'
    '<parameter name="days">2</parameter></invoke></minimax:tool_call>',
    "<tool_call>weather<arg_key>city</arg_key><arg_value>New York</arg_value>"
    "<arg_key>days</arg_key><arg_value>2</arg_value></tool_call>",
    f"to=functions.weather <|constrain|>json<|message|>{json.dumps(ARGUMENTS)}",
    f"<|tool_call_begin|>functions.weather:0<|tool_call_argument_begin|>{json.dumps(ARGUMENTS)}",
    f"[TOOL_CALLS]weather[ARGS]{json.dumps(ARGUMENTS)}",
    f"[TOOL_CALLS]weather[CALL_ID]abcdefghi[ARGS]{json.dumps(ARGUMENTS)}",
    f"<\uff5ctool\u2581call\u2581begin\uff5c>weather<\uff5ctool\u2581sep\uff5c>{json.dumps(ARGUMENTS)}",
    '<|tool_call>call:weather{city:<|"|>New York<|"|>,days:2}<tool_call|>',
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("model"), TEMPLATE)


@pytest.mark.parametrize("text", NOTATIONS)
def test_a_call_matches_in_each_notation_and_only_with_the_same_arguments(text):
    recorded = to_messages(ROW)[1]["tool_calls"]
    before, calls = find_calls(f"Hm.</think>Looking.{text}")
    assert (before, same_calls(calls, recorded)) == ("Hm.</think>Looking.", True)
    for other in (text.replace("New York", "NewYork"), text.replace("2", "3"), text * 2):
        assert not same_calls(find_calls(other)[1], recorded)
    assert find_calls(f"Perhaps {text}</think>No.")[1] == []


def converse(model, row, *answers):
    chat = Chat(Target(str(model)))
    prompt = Prompt(0, "row", to_messages(row))
    rounds = Rounds([prompt], chat, Rejects(), max_tokens=200, max_length=500, seed=0)
    for answer in answers:
        [turn] = rounds.next_turns()
        rounds.record(turn, Answer([*chat.encode(answer), END]))
    assert rounds.are_over
    [made] = rounds.conversations
    return chat.text(made.samples[-1].input_ids), chat.text(made.supervised_ids()), rounds.counts


@pytest.mark.parametrize("row", [ROW, SHAREGPT])
def test_a_result_is_replayed_after_the_recorded_call_and_the_call_is_trained_on(model, row):
    seen, supervised, counts = converse(model, row, CALL, "Dry.")
    assert seen == f"tools\nweather\nuser\nRain?\nassistant\n{CALL}\ntool\ndry\nassistant\nDry."
    assert (supervised, counts["tool_results_replayed"], counts["turns_dropped"]) == (
        f"{CALL}Dry.",
        1,
        0,
    )


@pytest.mark.parametrize("answer", [CALL.replace("York", "Delhi"), "I would not know."])
def test_any_other_answer_ends_the_conversation_and_is_counted(model, answer):
    seen, supervised, counts = converse(model, ROW, answer)
    assert (supervised, "dry" in seen) == (answer, False)
    assert counts["conversations_ended_at_a_tool_call"] == counts["turns_dropped"] == 1


def test_a_call_for_which_the_row_has_no_result_ends_it_too(model):
    row = {"tools": ROW["tools"], "turns": ["Rain?", "And now?"]}
    assert converse(model, row, CALL)[2]["conversations_ended_at_a_tool_call"] == 1
    assert converse(model, row, "No.", CALL)[2]["conversations_ended_at_a_tool_call"] == 0


def test_a_server_that_renders_gets_openais_form(model):
    request = Chat(Target(str(model))).request(to_messages(ROW), open_turn=True)
    assert (request["tools"], list(request["messages"][0])) == (ROW["tools"], ["role", "content"])
    assert request["messages"][1]["tool_calls"] == [RECORDED | {"type": "function"}]
    reasoned = [
        *to_messages(ROW)[:3],
        {"role": "assistant", "content": "", "reasoning_content": "Hm."},
    ]
    assert Chat(Target(str(model))).request(reasoned, True)["messages"][3]["reasoning"] == "Hm."


@pytest.mark.parametrize(
    "tools", ["{", [{"parameters": {}}], "[" * 40 + "]" * 40, [{"name": "\ud800"}]]
)
def test_broken_tools_make_a_broken_row(tools):
    with pytest.raises(BrokenRowError, match="`tools`"):
        to_messages(ROW | {"tools": tools})


def test_the_query_shows_the_tools_or_stops_and_a_dump_learns_recorded_calls(
    model, tiny_model, tmp_path, capsys
):
    rows = write_jsonl(tmp_path / "rows.jsonl", [ROW])
    words = ["--", "--data", rows, "--max-tokens", 4, "--save"]
    with pytest.raises(StepError, match="ignores `tools`"):
        run_step(QUERY, "--model", tiny_model, *words, tmp_path / "ignored")
    run_step(QUERY, "--model", model, *words, tmp_path / "shown")
    [made] = conversations(tmp_path / "shown")
    assert "weather" in Target(str(model)).tokenizer.decode(made["samples"][0]["input_ids"])
    run_step(DUMP, "--model", model, "--input-data", rows, "--output-dir", tmp_path / "states")
    assert f" {len(CALL) + len('No.') + 2} supervised tokens" in capsys.readouterr().out
