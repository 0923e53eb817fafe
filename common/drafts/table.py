"""The algorithms: each folder here whose `options.py` declares an `ALGORITHM`.

To add one, add such a folder with a `draft.py` that has the functions of `protocol.DraftModule`,
and a template in `pipelines/templates`.
"""

from importlib import import_module
from pathlib import Path

from .options import Algorithm


def _declared() -> dict[str, Algorithm]:
    folders = sorted(file.parent.name for file in Path(__file__).parent.glob("*/options.py"))
    return {name: import_module(f".{name}.options", __package__).ALGORITHM for name in folders}


ALGORITHMS = _declared()
AUTO = "auto"
"""In place of an algorithm's name: whichever a draft's config states."""


def method_of(algorithm: str) -> str:
    """vLLM's `method` for an algorithm. One that only the engines know keeps its name."""
    if algorithm in ALGORITHMS:
        return ALGORITHMS[algorithm].method
    return algorithm
