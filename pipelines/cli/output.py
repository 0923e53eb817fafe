"""Where words go. With `--json`, standard output holds only JSON, and the rest goes to stderr."""

import json
import os
import re
import shlex
import sys
from functools import cached_property
from typing import TYPE_CHECKING, TextIO

from ..findings import CommandError

if TYPE_CHECKING:
    from rich.console import Console

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Users' text must not steer the terminal."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def command_line(*words: str) -> str:
    """A command for the user to type, in the way that they started this one."""
    started = sys.argv[0]
    if not started.endswith("launch.py"):
        return shlex.join(["draftline", *words])
    return shlex.join([*(["uv", "run"] if "UV" in os.environ else ["python"]), started, *words])


class Output:
    def __init__(self, as_json: bool) -> None:
        self.as_json = as_json
        self.secrets: set[str] = set()
        self.stream: TextIO = sys.stderr if as_json else sys.stdout
        for stream in (sys.stdout, sys.stderr):
            reconfigure = getattr(stream, "reconfigure", None)
            if reconfigure:
                reconfigure(errors="backslashreplace")

    @cached_property
    def console(self) -> "Console":
        from rich.console import Console

        return Console(file=self.stream, markup=False, emoji=False, highlight=False)

    @property
    def is_terminal(self) -> bool:
        return self.stream.isatty()

    def masked(self, text: str) -> str:
        for secret in sorted(self.secrets, key=len, reverse=True):
            text = text.replace(secret, "***").replace(json.dumps(secret)[1:-1], "***")
        return text

    def say(self, text: str = "", style: str = "") -> None:
        """Lines are never wrapped, so that paths and commands can be copied."""
        text = self.masked(text)
        if style and self.is_terminal:
            self.console.print(printable(text), style=style, soft_wrap=True)
        else:
            print(printable(text), file=self.stream, flush=True)

    def write(self, text: str, style: str = "") -> None:
        """A piece of a line, shown at once."""
        if style and self.is_terminal:
            self.console.print(printable(text), style=style, soft_wrap=True, end="")
        else:
            print(printable(text), file=self.stream, flush=True, end="")

    def data(self, value: object) -> None:
        if self.as_json:
            print(self.masked(json.dumps(value)), flush=True)

    def error(self, message: str) -> None:
        print(f"error: {printable(self.masked(message))}", file=sys.stderr)
        self.data({"error": message})

    def asks(self, question: str) -> bool:
        """Whether the user agrees."""
        print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
        answer = ""
        if sys.stdin:
            answer = sys.stdin.readline()
        if not answer:
            print(file=sys.stderr)
        return answer.strip().lower() in ("y", "yes")

    def confirm(self, question: str, undone: str = "submitted") -> None:
        """Return only if the user agrees."""
        if not self.asks(question):
            raise CommandError(f"nothing was {undone}. Pass --yes to go ahead without the question")
