"""Make sure that a server runs the target: with its tokenizer, and with its adapter."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ...errors import BrokenRowError, StepError
from ...notices import warn
from ...targets.adapter import served_name
from ...targets.merging import LowRankUpdates
from ..launch import Launch
from .client import RequestRefusedError
from .connection import Connection

Listed = dict[str, Any]
"""An entry of `/v1/models`. That of an adapter names its base model as `parent`."""

_SAMPLE = "Draft heads guess 3 tokens; the target verifies them."


@dataclass(frozen=True)
class Served:
    """The model on a server."""

    connection: Connection
    name: str
    max_length: int | None
    is_vllm: bool = False
    base: str | None = None
    """For an adapter: the name under which the server runs the model without it."""

    def encode_chat(self, request: dict[str, Any]) -> list[int]:
        try:
            return list(self.connection.ask("/tokenize", {"model": self.name} | request)["tokens"])
        except RequestRefusedError as error:
            raise BrokenRowError(f"{self.connection.name} cannot encode it: {error}") from None


def _adapter_among(models: list[Listed], connection: Connection, launch: Launch) -> Listed:
    """The target's adapter. On someone else's server, `--served-model-name` may name it."""
    assert launch.target.lora
    name, asked = launch.target.lora.name, launch.flags.value("served_model_name")
    adapters = [model for model in models if model.get("parent")]
    if connection.process or not asked:
        found = [m for m in adapters if name in (m["id"], m.get("root"))]
        found += [m for m in adapters if m["id"] == served_name(name)]
    else:
        # A gateway may list an adapter with no parent, and a server may have it merged in.
        bases = {launch.target.name, *(model["parent"] for model in adapters)}
        found = [m for m in models if m["id"] == asked and bases.isdisjoint((asked, m.get("root")))]
    if not found:
        raise StepError(
            "server-refused",
            f"{connection.name} has {', '.join(m['id'] for m in models[:20])}, and none of them is "
            f"known to be the adapter {name}. Give its name there as --served-model-name.",
        )
    return found[0]


def _model_among(models: list[Listed], connection: Connection, launch: Launch) -> Listed:
    adapters = [model["id"] for model in models if model.get("parent")]
    if adapters and connection.process:
        said = f"{connection.name} has loaded the adapter {adapters[0]}, and would run without it"
        raise StepError("bad-argument", f"{said}. Give it as --lora, and not to the engine.")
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
    if model["id"] in adapters:
        warn(f"{model['id']} is an adapter. Unless `lora` names it, later tasks run without it")
    return model


def _listed(connection: Connection, launch: Launch) -> Served:
    listing = connection.ask("/v1/models")
    models = None
    if isinstance(listing, dict):
        models = listing.get("data")
    if not models:
        raise StepError("server-refused", f"{connection.name} lists no model at /v1/models")
    lengths = {model["id"]: model.get("max_model_len") for model in models}
    if launch.target.lora:
        model = _adapter_among(models, connection, launch)
    else:
        model = _model_among(models, connection, launch)
    name, base, engine = model["id"], model.get("parent"), model.get("owned_by")
    length = lengths[name] or lengths.get(base)
    if base and engine == "sglang" and not connection.process:
        # Its OpenAI API would take the adapter's name alone for the base model.
        name = f"{base}:{name}"
    return Served(connection, name, length, engine == "vllm", base)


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


def require_effect(
    served: Served, launch: Launch, scores: Callable[[list[int], str], object]
) -> None:
    """Fail if the server computes the same with the target's adapter as without it.

    An engine passes over the modules whose names it does not know. `scores` gives the
    log-probabilities after some tokens, from the model of a name, or nothing if it cannot.
    """
    adapter = launch.target.lora
    if adapter is None or served.base in (None, served.name):
        return
    tokens = launch.target.tokenizer.encode(_SAMPLE)[: max(launch.length - 1, 1)]
    adapted = scores(tokens, served.name)
    is_same = adapted and adapted == scores(tokens, str(served.base))
    if is_same and not LowRankUpdates(adapter).are_zero:
        raise StepError(
            "wrong-input",
            f"on {served.connection.name}, the adapter {adapter.name} changes nothing: the engine "
            f"does not apply modules such as {next(iter(adapter.modules))}. Was it trained on "
            "another class of the model?",
        )
