"""On each family's real template, loss falls on what the target would generate after vLLM's prompt.

vLLM renders each prompt itself, and its reasoning parsers read each answer.
"""

import json
import os
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest

from common.prompts.tools import call_of
from tests.support.chats import Speaker, assistant, save_chat, user
from tests.support.commands import ROOT
from tests.support.releases import FOLDER

pytestmark = [pytest.mark.contract, pytest.mark.xdist_group("chat templates")]


@dataclass(frozen=True)
class Template:
    stops: tuple[str, ...]
    """The token that ends an answer, and then any that ends a call."""
    reasons: bool = True
    parser: str = ""
    switch: str = ""
    """Its argument that turns reasoning on, where that is off by default."""
    calls: str = "as in vllm"
    """Or `none`, or `better`: vLLM's own rendering refuses, loses or garbles a call."""
    has_system: bool = True
    lists_tools: bool = True


CHATML = ("<|im_end|>",)
GLM = ("<|user|>", "<|observation|>")
DEEPSEEK = ("<\uff5cend\u2581of\u2581sentence\uff5c>",)
GEMMA = ("<turn|>", "<|tool_response>")
TEMPLATES = {
    "qwen2_5": Template(CHATML, reasons=False),
    "qwen3": Template(CHATML, parser="qwen3"),
    "qwen3_thinking_2507": Template(CHATML, parser="deepseek_r1"),
    "qwen3_coder": Template(CHATML, reasons=False),
    "qwen3_5_think": Template(CHATML, parser="qwen3"),
    "qwen3_5_nothink": Template(CHATML, parser="qwen3", switch="enable_thinking"),
    "qwen3_6": Template(CHATML, parser="qwen3"),
    "glm4moe": Template(GLM, parser="glm45"),
    "glm4_7": Template(GLM, parser="glm45"),
    "glm5_3": Template(GLM, parser="glm45"),
    "deepseekv3": Template(DEEPSEEK, parser="deepseek_r1", calls="better", lists_tools=False),
    "deepseek_r1_distill": Template(
        DEEPSEEK, parser="deepseek_r1", calls="better", lists_tools=False
    ),
    "deepseek-ai-DeepSeek-V3.1": Template(
        DEEPSEEK, parser="deepseek_v3", switch="thinking", lists_tools=False
    ),
    "deepseek-ai-DeepSeek-V4": Template(DEEPSEEK, parser="deepseek_v4", switch="enable_thinking"),
    "moonshotai-Kimi-K2": Template(CHATML, reasons=False, calls="better"),
    "Kimi-K2-Thinking": Template(CHATML, parser="deepseek_r1", calls="none"),
    "Kimi-K3": Template(("<|end_of_msg|>",)),
    "MiniMax-M2": Template(("[e~[",), parser="minimax_m2"),
    "MiniMax-M3": Template(("[e~[",)),
    # vLLM renders this family with an encoder of its own, which keeps the reasoning of a call.
    "gptoss": Template(("<|return|>", "<|call|>"), calls="better"),
    "gemma3": Template(("<end_of_turn>",), reasons=False, calls="none"),
    "gemma4": Template(GEMMA, parser="gemma4", switch="enable_thinking"),
    # vLLM gives this one a system turn as a list, which it prints in Python's notation.
    "google-gemma-4-31B-it": Template(
        GEMMA, parser="gemma4", switch="enable_thinking", calls="better", has_system=False
    ),
    "llama3_1": Template(("<|eot_id|>",), reasons=False),
    # It loses the system turn once a tool has answered.
    "mistralai-Mistral-Nemo-Instruct-2407": Template(
        ("</s>",), reasons=False, calls="better", has_system=False
    ),
    "Mistral-Small-3.2-24B-Instruct-2506": Template(("</s>",), reasons=False),
    "mistralai-Ministral-3-14B-Reasoning-2512": Template(("</s>",)),
    "mistral_large_4": Template(("</s>",)),
    "nemotron_3_nano": Template(CHATML, parser="nemotron_v3"),
    "HuggingFaceTB-SmolLM3-3B": Template(CHATML, parser="qwen3", calls="none"),
    "ByteDance-Seed-OSS": Template(("<seed:eos>",)),
    "StepFun3.5-Flash": Template(CHATML, parser="deepseek_r1"),
    "phi3_5": Template(("<|end|>",), reasons=False, calls="none"),
}
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "Where."}}}
FUNCTION = {"name": "weather", "description": "The forecast.", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": FUNCTION}]


def call(number, city):
    return call_of("weather", {"city": city}, f"abcdefgh{number}")


def result(number, text):
    return {"role": "tool", "content": text, "tool_call_id": f"abcdefgh{number}"}


def conversations(template):
    """Long enough for the dump to go from whole prompts over to excerpts."""

    def thought(number):
        return f"Thought {number}: «so»." if template.reasons else None

    system = [{"role": "system", "content": 'Be "brief".'}] if template.has_system else []
    talk, loop = [*system], [*system, user("Rain anywhere?")]
    for number in range(7):
        talk += [
            user(f"Question {number}, é?"),
            assistant(f"Answer {number}.\nAll.", thought(number)),
        ]
        loop += [
            assistant("", thought(number), call(number, f"Città {number}")),
            result(number, '"dry"'),
        ]
    loop += [assistant("Nowhere.", thought(8)), user("Sure?"), assistant("Yes.", thought(9))]
    loop[0] = loop[0] | {"tools": TOOLS}
    return {"talk": talk} if template.calls == "none" else {"talk": talk, "loop": loop}


def request(messages, arguments):
    """What a client sends for these messages."""
    sent = json.loads(json.dumps(messages))
    for message in sent:
        for each in message.get("tool_calls", ()):
            each["function"]["arguments"] = json.dumps(each["function"]["arguments"])
            message["content"] = message["content"] or None
    return {
        "tools": sent[0].pop("tools", None),
        "messages": sent,
        "chat_template_kwargs": arguments,
    }


def answers_in(messages):
    return [at for at, message in enumerate(messages) if message["role"] == "assistant"]


def arguments_of(template):
    return {template.switch: True} if template.switch else {}


@pytest.fixture(scope="module")
def runs(vllm, tmp_path_factory):
    """The messages and turns of each dump and query, and what vLLM says to them."""
    if not FOLDER or not Path(FOLDER, "templates").is_dir():
        pytest.skip("needs the public chat templates: see docs/development.md")
    folder, made, cases = tmp_path_factory.mktemp("templates"), {}, {}
    for name, template in TEMPLATES.items():
        source = Path(FOLDER, "templates", f"{name}.jinja").read_text()
        checkpoint, arguments = (
            save_chat(folder / name, source, *template.stops),
            arguments_of(template),
        )
        dump, query = Speaker(checkpoint), Speaker(checkpoint, **arguments)
        for kind, rows in conversations(template).items():
            turns = dump.dumped(rows)
            made[name, kind, "dump"] = rows, turns
            if kind == "talk" or template.lists_tools:
                queried = query.queried(rows, *(answer for _, answer in turns))
                made[name, kind, "query"] = queried.messages, query.turns(queried)
        if template.parser:
            answers = [a.removesuffix(template.stops[0]) for _, a in made[name, "talk", "dump"][1]]
            parsing = {"parser": template.parser, "arguments": arguments, "answers": answers}
            cases[name] = {"folder": str(checkpoint), **parsing}
    for key, (messages, _) in made.items():
        arguments = arguments_of(TEMPLATES[key[0]])
        requests = [request(messages[:at], arguments) for at in answers_in(messages)]
        cases[" ".join(key)] = {"folder": str(folder / key[0]), "requests": requests}
    shutil.copytree(folder / "qwen3", folder / "model")
    (folder / "cases.json").write_text(json.dumps(cases))
    command = [
        vllm / "python",
        ROOT / "tests/contracts/probes/vllm_chats.py",
        "cases.json",
        "said.json",
    ]
    environment = os.environ | {"VLLM_NO_USAGE_STATS": "1", "HF_HUB_OFFLINE": "1"}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return made, json.loads((folder / "said.json").read_text())


@pytest.mark.parametrize("name", TEMPLATES)
def test_each_answer_follows_the_prompt_that_vllm_builds(runs, name):
    made, said = runs
    for key in (key for key in made if key[0] == name):
        prompts = [prompt for prompt, _ in made[key][1]]
        if key[1] == "loop" and TEMPLATES[name].calls == "better":
            assert prompts[0] == said[" ".join(key)][0]
            assert all(f"Città {n}" in prompts[n + 1] for n in range(7))
        else:
            assert prompts == said[" ".join(key)], key


@pytest.mark.parametrize("name", TEMPLATES)
def test_loss_falls_on_the_reasoning_the_answer_and_one_stop_token(runs, name):
    made, _ = runs
    stops = TEMPLATES[name].stops
    for messages, turns in (made[key] for key in made if key[::2] == (name, "dump")):
        for at, (_, answer) in zip(answers_in(messages), turns, strict=True):
            message = messages[at]
            cities = [
                each["function"]["arguments"]["city"] for each in message.get("tool_calls", ())
            ]
            texts = filter(None, [message.get("reasoning_content"), message["content"], *cities])
            places = [answer.index(text) for text in texts]
            assert places == sorted(places)
            assert answer.endswith(stops[-1] if cities else stops[0])
            assert sum(map(answer.count, stops)) == 1


@pytest.mark.parametrize("name", TEMPLATES)
def test_the_query_reads_back_what_the_dump_wrote(runs, name):
    def told(message):
        texts = (message.get(key, "").strip() for key in ("role", "reasoning_content", "content"))
        return *texts, message.get("tool_calls")

    made, _ = runs
    for key in (key for key in made if key[::2] == (name, "query")):
        assert list(map(told, made[key][0])) == list(map(told, made[*key[:2], "dump"][0]))


@pytest.mark.parametrize("name", [name for name, each in TEMPLATES.items() if each.parser])
def test_vllms_reasoning_parser_reads_each_answer_as_the_row_has_it(runs, name):
    made, said = runs
    rows, _ = made[name, "talk", "dump"]
    wanted = [[rows[at]["reasoning_content"], rows[at]["content"]] for at in answers_in(rows)]
    assert [[text.strip() for text in parts] for parts in said[name]] == wanted
