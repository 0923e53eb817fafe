"""Make sure that a server runs the target: token ids mean nothing to another tokenizer."""

from dataclasses import dataclass
from typing import Any

from ...errors import BrokenRowError, StepError
from ..launch import Launch
from .client import RequestRefusedError
from .connection import Connection

_SAMPLE = "Draft heads guess 3 tokens; the target verifies them."


@dataclass(frozen=True)
class Served:
    """The model on a server."""

    connection: Connection
    name: str
    max_length: int | None

    def encode_chat(self, request: dict[str, Any]) -> list[int]:
        try:
            return list(self.connection.ask("/tokenize", {"model": self.name} | request)["tokens"])
        except RequestRefusedError as error:
            raise BrokenRowError(f"{self.connection.name} cannot encode it: {error}") from None


def _listed(connection: Connection, launch: Launch) -> Served:
    listing = connection.ask("/v1/models")
    models = None
    if isinstance(listing, dict):
        models = listing.get("data")
    if not models:
        raise StepError("server-refused", f"{connection.name} lists no model at /v1/models")
    asked = launch.flags.value("served_model_name")
    wanted = (m for m in models if (asked or launch.target.name) in (m["id"], m.get("root")))
    only = None
    if connection.process or (len(models) == 1 and not asked):
        only = models[0]
    model = next(wanted, only)
    if not model:
        raise StepError(
            "server-refused",
            f"{connection.name} has {', '.join(m['id'] for m in models[:20])}, and not "
            f"{asked or launch.target.name}. Name one with --served-model-name, before `--`.",
        )
    return Served(connection, model["id"], model.get("max_model_len"))


def identify(connection: Connection, launch: Launch) -> Served:
    with connection.explaining_refusals():
        served = _listed(connection, launch)
    try:
        body = {"model": served.name, "prompt": _SAMPLE, "add_special_tokens": False}
        said = connection.ask("/tokenize", body)
    except RequestRefusedError:
        return served
    theirs = None
    if isinstance(said, dict):
        theirs = said.get("tokens")
    if theirs and theirs != launch.target.tokenizer.encode(_SAMPLE, add_special_tokens=False):
        raise StepError(
            "wrong-input",
            f"{connection.name} runs {served.name}, whose tokenizer is not that of "
            f"{launch.target.name}",
        )
    return served
