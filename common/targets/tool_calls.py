"""Find the calls in a target's answer, in each family's own notation, and compare them."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from ..prompts.tools import Call, call_of

Found = Iterator[tuple[int, Call]]

_END_OF_REASONING = re.compile(r"</think>|<\|end\|>|<channel\|>|\[/THINK\]")
_OPENING = re.compile(
    r"\s*(\[TOOL_CALLS\]|<[^<>]{0,30}(_call|_tag|\u2581calls)[^<>]{0,20}>|\[)[\s\[]*$"
)
# A name, and then its arguments as JSON: gpt-oss, Kimi, Mistral, DeepSeek-V3.
_BEFORE_JSON = re.compile(
    r"(?:to=functions\.(?P<a>[\w.-]+)[^{]{0,60}<\|message\|>"
    r"|functions\.(?P<b>[\w.-]+):\d+\s*<\|tool_call_argument_begin\|>"
    r"|\[TOOL_CALLS\](?P<c>[\w.-]+)(?:\[CALL_ID\]\w+)?\[ARGS\]"
    r"|<\uff5ctool\u2581call\u2581begin\uff5c>(?:function<[^<>]+>)?(?P<d>[\w.-]+)(?:<[^<>]+>|\n```json)"
    r")\s*(?=\{)"
)
# A call and one of its arguments: Qwen3.5, then MiniMax and DeepSeek, then GLM.
_TAGGED = (
    (r"<function=([^>\n]+)>(.*?)</function>", r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>"),
    (
        r'<[^<>\s]*invoke name="([^"]+)">(.*?)</[^<>\s]*invoke>',
        r'parameter name="([^"]+)"[^<>]*>(.*?)</[^<>\s]*parameter>',
    ),
    (
        r"<tool_call>([\w.-]+)\s*((?:<arg_key>.*?)?)</tool_call>",
        r"<arg_key>(.*?)</arg_key>\s*<arg_value>(.*?)</arg_value>",
    ),
)
_GEMMA = re.compile(r"<\|tool_call>call:([\w.-]+)(\{.*?\})<tool_call\|>", re.S)
_GEMMA_QUOTE = '<|"|>'


def _object_at(text: str, at: int) -> tuple[dict[str, Any], int] | None:
    try:
        value, end = json.JSONDecoder().raw_decode(text, at)
    except (ValueError, RecursionError):
        return None
    if isinstance(value, dict):
        return (value, end)
    return None


def _named_json(text: str) -> Found:
    for match in _BEFORE_JSON.finditer(text):
        found = _object_at(text, match.end())
        if found:
            yield match.start(), call_of(next(filter(None, match.groups())), found[0])


def _tagged(text: str) -> Found:
    for call, argument in _TAGGED:
        for match in re.finditer(call, text, re.S):
            yield match.start(), call_of(match[1], dict(re.findall(argument, match[2], re.S)))


def _gemma(text: str) -> Found:
    for match in _GEMMA.finditer(text):
        pieces = enumerate(match[2].split(_GEMMA_QUOTE))
        as_json = (
            json.dumps(p) if n % 2 else re.sub(r"([\w.-]+):", r'"\1":', p) for n, p in pieces
        )
        found = _object_at("".join(as_json), 0)
        if found:
            yield match.start(), call_of(match[1], found[0])


def _plain_json(text: str) -> Found:
    """Qwen3, Llama and most others."""
    end = 0
    for match in re.finditer(r'\{\s*"(name|arguments|parameters|type)"', text):
        if match.start() >= end and (found := _object_at(text, match.start())):
            value, end = found
            arguments = value.get("arguments", value.get("parameters"))
            if isinstance(value.get("name"), str) and isinstance(arguments, dict):
                yield match.start(), call_of(value["name"], arguments)


def find_calls(text: str) -> tuple[str, list[Call]]:
    """The text before the first call, and the calls. One that is only thought of is none."""
    start = max((match.end() for match in _END_OF_REASONING.finditer(text)), default=0)
    for notation in (_named_json, _tagged, _gemma, _plain_json):
        found = list(notation(text[start:]))
        if found:
            before = text[: start + found[0][0]]
            while opening := _OPENING.search(before, max(len(before) - 200, 0)):
                before = before[: opening.start()]
            return before, [call for _, call in found]
    return text, []


def _same_value(made: object, recorded: object) -> bool:
    """Tagged notations write every value as text."""
    if made == recorded or not isinstance(made, str) or isinstance(recorded, str):
        return made == recorded
    try:
        return made == str(recorded) or bool(json.loads(made) == recorded)
    except (ValueError, RecursionError):
        return False


def _same_call(made: Call, recorded: Call) -> bool:
    """A table pads a call with null for the arguments of other functions."""
    ours, theirs = made["function"], recorded["function"]
    one, other = ours["arguments"], theirs["arguments"]
    same = (_same_value(one.get(key), other.get(key)) for key in {*one, *other})
    return ours["name"] == theirs["name"] and all(same)


def same_calls(made: Sequence[Call], recorded: Sequence[Call]) -> bool:
    """In the same order, since results are told apart by nothing else in most templates."""
    return 0 < len(made) == len(recorded) and all(map(_same_call, made, recorded))
