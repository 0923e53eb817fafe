"""A step's warnings. Each is printed, and kept for the run's summary, its JSON and its report."""

_MOST_KEPT = 20

kept: list[str] = []
"""The first few warnings of this process, each once. The step's progress file carries them."""


def warn(text: str) -> None:
    print(f"warning: {text}")
    if text not in kept and len(kept) < _MOST_KEPT:
        kept.append(text)
