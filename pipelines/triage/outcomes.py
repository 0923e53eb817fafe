"""`outcomes.json`: how each model fared at each stage, in our runs and in others' reports."""

import json
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, ValidationError

from ..findings import CommandError

FILE = "docs/outcomes.json"
VERSION = 1

Level = Literal["rehearsal", "trial", "run"]


class _Entry(BaseModel):
    model_config = ConfigDict(extra="forbid")

    model: str
    stage: Literal["query", "dump", "train", "bench"]
    cause: str | None = None
    """None if it succeeded."""
    hardware: str | None = None


class StageOutcome(_Entry):
    """How one stage of one of our runs ended."""

    algorithm: str
    level: Level
    date: str
    run: str
    """The run's id."""
    engine: str | None = None
    acceptance_length: float | None = None


class Report(_Entry):
    """An outcome that someone else has published."""

    by: str
    source: str


class Outcomes(BaseModel):
    """The whole file."""

    model_config = ConfigDict(extra="forbid")

    version: int = VERSION
    ours: list[StageOutcome] = []
    reported: list[Report] = []

    def with_added(self, added: list[StageOutcome]) -> "Outcomes":
        """A copy with more outcomes. Each replaces an earlier one that says the same."""
        kept = {
            (o.model, o.algorithm, o.stage, o.level, o.engine, o.hardware, o.cause): o
            for o in sorted([*self.ours, *added], key=lambda outcome: outcome.date)
        }
        return self.model_copy(update={"ours": sorted(kept.values(), key=lambda o: o.model)})

    def to_text(self) -> str:
        """The file's JSON, with one entry a line, so that two people's records merge."""

        def lines(entries: list[StageOutcome] | list[Report]) -> str:
            return ",".join(f"\n  {entry.model_dump_json(exclude_none=True)}" for entry in entries)

        ours, reported = lines(self.ours), lines(self.reported)
        return f'{{"version": {VERSION},\n"ours": [{ours}\n],\n"reported": [{reported}\n]}}\n'


def read_outcomes(path: Path) -> Outcomes:
    try:
        stored = json.loads(path.read_bytes())
    except FileNotFoundError:
        return Outcomes()
    except json.JSONDecodeError as error:
        raise CommandError(f"{path}:{error.lineno}: this is not JSON: {error.msg}") from None
    except ValueError as error:
        raise CommandError(f"{path} is not text: {error}") from None
    version = None
    if isinstance(stored, dict):
        version = stored.get("version")
    if version != VERSION:
        raise CommandError(
            f"{path} has format version {version}, and this draftline reads version {VERSION}. "
            "Upgrade draftline; the file is untouched."
        )
    try:
        return Outcomes.model_validate(stored)
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(str(part) for part in first["loc"])
        raise CommandError(f"{path}: {key}: {first['msg']}") from None
