"""Train a draft inside your own training loop. docs/python.md describes it."""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from common.companion.companion import Acceptance, Companion
    from common.errors import StepError as Error

__all__ = ["Acceptance", "Companion", "Error"]

# Our `common` loads as `draftline.common`, since a program may have a package of that name.
# The wheel holds it in this folder, and a clone beside it.
_HERE = Path(__file__).resolve().parent
CODE_ROOT = _HERE if (_HERE / "common").is_dir() else _HERE.parent
__path__ = list(dict.fromkeys(map(str, (_HERE, CODE_ROOT))))


def __getattr__(name: str) -> Any:
    """On first use, because the command line imports this package too, and needs no torch."""
    if name not in __all__:
        raise AttributeError(f"module 'draftline' has no attribute {name!r}")
    if name == "Error":
        return import_module(".common.errors", __name__).StepError
    return getattr(import_module(".common.companion.companion", __name__), name)
