"""Find secrets that are written out, so that they can be reported and never shown."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from ..findings import Place
from .nodes import Node

_TOKEN = re.compile(
    r"(?<![\w/.-])(hf_[A-Za-z0-9]{30,}|gh[pousr]_[A-Za-z0-9]{30,}|github_pat_\w{30,}"
    r"|glpat-[\w-]{20,}|nvapi-[\w-]{30,}|sk-[\w-]{32,}|wandb_v1_\w{30,}|AKIA[A-Z0-9]{16})"
)
_IN_URL = re.compile(r"://[^\s/:@]{1,100}:([^\s/@<>$]{6,200})@")
_NAMED = re.compile(
    r"(?i)(?<![\w-])(?:(--[\w-]{1,60})[ =]|([\w-]{1,60})['\"]?(?:=|: +))"
    r"['\"]?([^\s'\"<>$/~.{\[-][^\s'\"<>]{7,})"
)
_SECRET_NAME = re.compile(
    r"(?i)(^|[_-])(token|secret|passw(or)?d|(api|access|secret|private)[_-]?key|credentials?)$"
)
# These name a piece of a vocabulary.
_VOCABULARY = re.compile(
    r"(?i)(^|[_-])(pad|[be]os|unk|mask|sep|cls|stop|start|end|image)[_-]token$"
)


@dataclass(frozen=True)
class Secret:
    value: str
    name: str
    certain: bool
    """It has the form of a well-known token, and is not merely named like one."""


def secrets_in(text: str) -> list[Secret]:
    found = {match[1]: Secret(match[1], "", False) for match in _IN_URL.finditer(text)}
    for flag, key, value in _NAMED.findall(text):
        name = flag or key
        if _SECRET_NAME.search(name) and not _VOCABULARY.search(name):
            found[value] = Secret(value, name, False)
    for value in _TOKEN.findall(text):
        found[value] = Secret(value, found[value].name if value in found else "", True)
    return list(found.values())


def written_secrets(node: Node, key: str = "") -> Iterator[tuple[Secret, Place]]:
    if isinstance(node.value, dict):
        for name, child in node.value.items():
            yield from written_secrets(child, name)
    elif isinstance(node.value, list):
        for item in node.value:
            yield from written_secrets(item)
    elif len(node.text) >= 8:
        yield from ((secret, node.at) for secret in secrets_in(f"{key}: {node.text}"))
