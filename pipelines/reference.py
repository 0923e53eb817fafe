"""`python -m pipelines.reference` rewrites what the docs take from the code's declarations."""

import json
import re
from collections.abc import Collection, Iterable
from pathlib import Path

from pydantic import BaseModel

from common.engines.table import ENGINES
from common.options.describe import markdown_table
from common.steps.table import SCRIPTS
from slurm_factory.settings import HelperSettings, Profile, SiteSettings, SlurmConfig

from .bundled import CODE_ROOT
from .checks.codes import READING, SILENCEABLE
from .recipe.json_schema import json_schema
from .recipe.schema import ModelFacts, Pipeline, Task, Top, Weights
from .triage import outcomes, page

DOCS = CODE_ROOT / "docs"
_BLOCK = re.compile(r"(<!-- generated: ([\w -]+) -->\n).*?(<!-- end -->)", re.S)


def _table(heads: list[str], rows: Iterable[Iterable[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [heads, ["---"] * len(heads), *rows])


def _keys(model: type[BaseModel], without: Collection[str] = ()) -> str:
    rows = []
    for name, field in model.model_fields.items():
        empty = field.is_required() or field.default in (None, "", [], {})
        if empty:
            default = "none"
        else:
            default = f"`{json.dumps(field.default)}`"
        if name not in without:
            rows.append([f"`{field.alias or name}`", default, field.description or ""])
    return _table(["Key", "Default", "Meaning"], rows)


def _codes(codes: dict[str, str]) -> str:
    return _table(["Code", "Meaning"], ([f"`{code}`", text] for code, text in codes.items()))


def _scripts() -> str:
    rows = []
    for name, script in SCRIPTS.items():
        engine = ENGINES.get(script.engine)
        rows.append([f"`{name}`", script.options.step, engine.name if engine else "-"])
    return _table(["Script", "Step", "Engine"], rows)


def _tables() -> dict[str, str]:
    return {
        "top": _keys(Top),
        "model": _keys(ModelFacts),
        "weights": _keys(Weights),
        "pipeline": _keys(Pipeline),
        "task": _keys(Task),
        "slurm_config": _keys(SlurmConfig),
        "profile": _keys(Profile, without=SiteSettings.model_fields),
        "prepare": _keys(HelperSettings),
        "reading codes": _codes(READING),
        "other codes": _codes(SILENCEABLE),
        "scripts": _scripts(),
        **{script.options.step: markdown_table(script.options) for script in SCRIPTS.values()},
        **{f"engine {name}": markdown_table(engine.options) for name, engine in ENGINES.items()},
    }


def generated() -> dict[Path, str]:
    """Each file, with the text that it should have."""
    tables = _tables()
    files = {
        path: _BLOCK.sub(lambda m: f"{m[1]}\n{tables[m[2]]}\n\n{m[3]}", path.read_text("utf-8"))
        for path in sorted(DOCS.glob("*.md"))
    }
    recorded = outcomes.read_outcomes(CODE_ROOT / outcomes.FILE)
    files[CODE_ROOT / page.FILE] = page.render_page(CODE_ROOT, recorded)
    return files | {DOCS / "recipe.schema.json": json.dumps(json_schema(), indent=1) + "\n"}


if __name__ == "__main__":
    for path, text in generated().items():
        path.write_text(text, "utf-8")
