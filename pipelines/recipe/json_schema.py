"""The recipe format as a JSON Schema, for editors. The dry run checks far more than it can."""

from typing import Any

from pydantic import BaseModel

from common.options.declaration import Options, options_of
from common.steps.table import SCRIPTS
from slurm_factory.settings import HelperSettings, SlurmConfig

from ..bundled import TEMPLATES
from .schema import TASK_KEY, ModelFacts, Pipeline, Recurrent, Task, Top, Weights

Schema = dict[str, Any]

_SCALAR = ["string", "number", "boolean", "null"]
_VARIABLE = {"type": "string", "pattern": "<<.+>>"}
_KEPT = ("type", "const", "minimum", "maximum", "exclusiveMinimum")


def _ref(name: str) -> Schema:
    return {"$ref": f"#/definitions/{name}"}


_STRUCTURES = {
    "model": _ref("model"),
    "prepare": _ref("prepare"),
    "weights": _ref("weights"),
    "recurrent": _ref("recurrent"),
    "pipeline": _ref("pipeline"),
    "slurm_config": _ref("slurm_config"),
    "args": {"type": ["object", "array", "string"]},
    "engine_args": {"type": ["object", "array", "string"]},
    "environment": {"type": ["object", "array"], "items": {"type": "object"}},
    "inline": {"type": _SCALAR},
    "script": {"type": "string", "examples": list(SCRIPTS)},
}


def _value(strict: Schema) -> Schema:
    """As YAML gives it: `array: 0` is a number, and a list of words may be one string."""
    strict = strict.get("anyOf", [strict])[0]
    kept = {key: strict[key] for key in _KEPT if key in strict}
    looser = {"string": ["string", "number"], "array": ["array", "string"]}
    return kept | {"type": looser.get(kept["type"], kept["type"])}


def _mapping(model: type[BaseModel]) -> Schema:
    """Any value may be a variable, or a null that removes the key."""
    properties = {
        key: {
            "description": field["description"],
            "anyOf": [_STRUCTURES.get(key) or _value(field), _ref("open")],
        }
        for key, field in model.model_json_schema()["properties"].items()
    }
    return {"type": "object", "properties": properties, "additionalProperties": False}


def _arguments(model: type[Options]) -> Schema:
    """Only hints: an option has several spellings, and an engine's flags pass through."""
    hints = {
        o.spelling.lstrip("-"): {"description": o.field.description} for o in options_of(model)
    }
    return {"properties": {"args": {"properties": hints}}}


def json_schema() -> Schema:
    scripts = {
        step: [name for name, script in SCRIPTS.items() if script.options.step == step]
        for step in dict.fromkeys(script.options.step for script in SCRIPTS.values())
    }
    by_script = [
        {
            "if": {"properties": {"script": {"enum": names}}, "required": ["script"]},
            "then": _arguments(SCRIPTS[names[0]].options),
        }
        for names in scripts.values()
    ]
    tasks = {f"^{TASK_KEY.pattern}$": {"anyOf": [_ref("task"), _ref("open")]}}
    top = _mapping(Top)
    top["properties"]["extends"] = {
        "description": "A built-in template, or a file.",
        "type": ["string", "null"],
        "examples": sorted(file.stem for file in TEMPLATES.glob("*.yaml")),
    }
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "draftline recipe",
        **top,
        "definitions": {
            "open": {"anyOf": [_VARIABLE, {"type": "null"}]},
            "model": _mapping(ModelFacts),
            "prepare": _mapping(HelperSettings),
            "weights": _mapping(Weights),
            "recurrent": _mapping(Recurrent),
            "pipeline": _mapping(Pipeline) | {"patternProperties": tasks},
            "task": _mapping(Task) | {"allOf": by_script},
            "slurm_config": _mapping(SlurmConfig),
        },
    }
