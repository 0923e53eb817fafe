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
