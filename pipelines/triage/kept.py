"""Keep the verdicts on large logs, so that `status` reads each only once."""

import json
import os
import zlib
from contextlib import suppress
from functools import cache
from typing import Any

from common.failures import catalogue
from common.failures.lines import Clue, Weight
from common.failures.sieve import Line
from common.failures.verdict import Verdict
from slurm_factory import paths

from ..runs.run import Run


@cache
def _rules() -> int:
    """It changes with the catalogue and with the code that applies it."""
    files = sorted(file for file in catalogue.FILE.parent.iterdir() if file.is_file())
    return zlib.crc32(b"".join(file.read_bytes() for file in files))


def _file(log: str) -> str:
    return f"{paths.STATE}/{os.path.basename(log)}.verdict"


def _number_of(mode: catalogue.Mode | None) -> int | None:
    if mode is None:
        return None
    return catalogue.modes_and_variants().index(mode)


def _mode_of(number: int | None) -> catalogue.Mode | None:
    if number is None:
        return None
    return catalogue.modes_and_variants()[number]


def keep(run: Run, log: str, size: int, verdict: Verdict) -> None:
    stored: dict[str, Any] = {
        "of": [size, _rules()],
        "mode": _number_of(verdict.mode),
        "may_retry": verdict.may_retry,
        "clues": [[vars(clue.line), clue.weight, _number_of(clue.mode)] for clue in verdict.clues],
        "last_lines": [vars(line) for line in verdict.last_lines],
    }
    run.mark(_file(log), json.dumps(stored).encode())


def kept(run: Run, log: str, size: int) -> Verdict | None:
    """The verdict on the log at this size, if these rules have given one. A log only grows."""
    with suppress(ValueError, LookupError, TypeError):
        stored = json.loads(run.site.read(run.folder, [_file(log)])[_file(log)])
        if stored["of"] == [size, _rules()]:
            clues = [
                Clue(Line(**line), Weight(weight), _mode_of(mode))
                for line, weight, mode in stored["clues"]
            ]
            last_lines = [Line(**line) for line in stored["last_lines"]]
            return Verdict(_mode_of(stored["mode"]), clues, stored["may_retry"], last_lines)
    return None
