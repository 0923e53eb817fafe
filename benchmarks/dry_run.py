"""CPU time of a strict dry run of all examples, against that of importing its libraries.

The two commands take turns, after a round that caches their bytecode. Prints one line of JSON.
"""

import json
import os
import resource
import statistics
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
ROUNDS = 11
SWEEP = ["launch.py", "--yaml", "examples", "--dryrun", "--strict"]
IMPORTS = ["-c", "import yaml, jinja2, submitit, rich.table; from pydantic import BaseModel"]


def _spent_by_children() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def cpu_seconds(words: list[str]) -> float:
    environment = {k: v for k, v in os.environ.items() if k != "PYTHONDONTWRITEBYTECODE"}
    before = _spent_by_children()
    subprocess.run(
        [sys.executable, *words], cwd=ROOT, env=environment, check=True, stdout=subprocess.DEVNULL
    )
    return _spent_by_children() - before


def main() -> None:
    pairs = [(cpu_seconds(SWEEP), cpu_seconds(IMPORTS)) for _ in range(ROUNDS + 1)][1:]
    sweep, imports = map(statistics.median, zip(*pairs, strict=True))
    figures = {"sweep_cpu_s": sweep, "imports_cpu_s": imports, "ratio": sweep / imports}
    print(json.dumps({name: round(value, 2) for name, value in figures.items()}))


if __name__ == "__main__":
    main()
