"""Secrets: which variables hold one, how they reach a step, and how they stay out of its log."""

import hmac
import os
import re
import secrets
import sys
from typing import Any, TextIO

SERVER_KEY_VARIABLE = "DRAFTLINE_SERVER_KEY"
_JOB_KEY_VARIABLE = "DRAFTLINE_JOB_KEY"
_SECRET = re.compile(
    r"(^|_)(TOKEN|SECRETS?|PASSWORD|PASSWD|PASS|(API)?KEY|CREDENTIALS?|PAT|AUTH)($|_)", re.I
)
# A shorter value would also be found in ordinary text.
_SHORTEST = 8


def is_secret_name(name: str) -> bool:
    return bool(_SECRET.search(name)) and not name.upper().endswith(
        ("_PATH", "_FILE", "_DIR", "_ID")
    )


def secret_values() -> set[str]:
    """Those in this process's environment. A path only says where a secret is kept."""
    named = (os.environ[name] for name in os.environ if is_secret_name(name))
    values = {value for value in named if len(value) >= _SHORTEST and value[0] != "/"}
    return values - {os.environ.get("DRAFTLINE_SECRETS", "")}


def with_secrets(words: list[str]) -> list[str]:
    """A step's arguments name each secret as `<<env.NAME>>`, since `ps` shows them to anyone."""
    for name in os.environ.get("DRAFTLINE_SECRETS", "").split():
        words = [word.replace(f"<<env.{name}>>", os.environ[name]) for word in words]
    return words


def job_key() -> bytes:
    """What all nodes of the job know, and nobody else. A step that is run by hand makes one."""
    return os.environ.setdefault(_JOB_KEY_VARIABLE, secrets.token_hex(24)).encode()


def server_key() -> str:
    """The key of the job's own server, which does not give the job's away."""
    return hmac.new(job_key(), b"server", "sha256").hexdigest()


class _MaskedStream:
    def __init__(self, stream: TextIO, hidden: set[str]) -> None:
        self._stream, self._hidden = stream, sorted(hidden, key=len, reverse=True)

    def write(self, text: str) -> int:
        shown = text
        for secret in self._hidden:
            shown = shown.replace(secret, "***")
        self._stream.write(shown)
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def mask_output() -> None:
    """Hide secrets in all that Python prints from now on, which includes its server's output."""
    hidden = {server_key(), *secret_values()}
    for name in ("stdout", "stderr"):
        setattr(sys, name, _MaskedStream(getattr(sys, name), hidden))
