"""The files that ship with draftline, in a checkout or in the wheel."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent

TEMPLATES = _PACKAGE / "templates"
# The folder that holds `common/` and `examples/`.
CODE_ROOT = _PACKAGE.parent


def find_file(name: str, bases: list[str]) -> Path | None:
    """The first of `bases` that holds `name`. A name under `examples/` may also be ours."""
    try:
        path = Path(name).expanduser()
        roots = [*bases, *([str(CODE_ROOT)] if path.parts[:1] == ("examples",) else [])]
        return next((Path(root, path) for root in roots if Path(root, path).exists()), None)
    except (OSError, RuntimeError, ValueError):
        return None
