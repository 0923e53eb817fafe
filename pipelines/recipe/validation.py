"""Hold a node to a pydantic model, and turn each complaint into a finding at its line."""

from collections.abc import Collection, Sequence
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError

from common.errors import did_you_mean
from slurm_factory.settings import Profile, SlurmConfig

from ..findings import Finding
from .nodes import Node
from .schema import TASK_KEY, Pipeline, Task, Top

Model = TypeVar("Model", bound=BaseModel)

_KINDS = {
    "dict_type": "it must be a mapping of keys to values",
    "model_type": "it must be a mapping of keys to values",
    "list_type": "it must be a list",
    "string_type": "it must be a single value",
    "int_parsing": "it must be a whole number",
    "int_type": "it must be a whole number",
    "float_parsing": "it must be a number",
    "bool_parsing": "it must be true or false",
}
_HOMES: dict[str, type[BaseModel]] = {
    "at the top level": Top,
    "under a task": Task,
    "under pipeline": Pipeline,
    "under a task's slurm_config": SlurmConfig,
    "in a cluster profile": Profile,
}


def keys_of(model: type[BaseModel], path: Sequence[str | int] = ()) -> list[str]:
    for key in path:
        annotation = model.model_fields[str(key)].annotation
        kinds = (annotation, *get_args(annotation))
        model = next(
            kind for kind in kinds if isinstance(kind, type) and issubclass(kind, BaseModel)
        )
    return [field.alias or name for name, field in model.model_fields.items()]


def _home_of(key: str) -> str:
    """A real key in the wrong place comes from a slip in indentation, or in an override's path."""
    if TASK_KEY.fullmatch(key):
        return "it belongs directly under pipeline"
    home = next((home for home, model in _HOMES.items() if key in model.model_fields), None)
    if home:
        return f"it belongs {home}"
    return ""


def _finding(
    error: Any, model: type[BaseModel], node: Node, where: str, others: Collection[str]
) -> Finding:
    path = [key for key in error["loc"] if key != "[key]"]
    name = ".".join([*filter(None, [where]), *map(str, path)]) or "the file"
    at = node.nearest(path).at
    if error["type"] == "extra_forbidden":
        known = [*keys_of(model, path[:-1]), *others]
        listed = f"the keys here are {', '.join(known)}"
        fix = _home_of(path[-1]) or did_you_mean(path[-1], known, listed)
        return Finding.error("unknown-key", f"unknown key {name}", node.nearest(path).named_at, fix)
    if error["type"] == "missing":
        return Finding.error(
            "missing-key", f"{name} is missing", at, "add it, or extend a template"
        )
    reason = error["msg"].removeprefix("Value error, ").replace("Input should be", "it must be")
    given = "what it is here"
    if isinstance(error["input"], str):
        given = repr(error["input"])[:80]
    return Finding.error(
        "bad-value", f"{name} cannot be {given}", at, _KINDS.get(error["type"], reason)
    )


def validate(
    model: type[Model],
    node: Node,
    where: str,
    findings: list[Finding],
    others: Collection[str] = (),
) -> Model | None:
    """Keys at fault are reported and then left out, so that the rest can still be checked."""
    values = node.plain(as_text=True)
    try:
        return model.model_validate(values)
    except ValidationError as failure:
        errors = failure.errors()
    findings += [_finding(error, model, node, where, others) for error in errors]
    faulty = {error["loc"][0] for error in errors if error["loc"]}
    try:
        sound = {}
        if isinstance(values, dict):
            sound = values
        return model.model_validate({key: v for key, v in sound.items() if key not in faulty})
    except ValidationError:
        return None
