"""Expected failures of a step. They are printed once, at the edge, without a traceback."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from difflib import get_close_matches

RETRY_STATUS = 75
_MOST_COMPARISONS = 5000
_comparisons_left = ContextVar("comparisons_left", default=math.inf)


class StepError(Exception):
    """A failure whose message tells the user what to do. `code` names its kind."""

    exit_status = 1

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


class DamagedError(StepError):
    """A stored file is not as it was written. `fault` follows its name, as in "is missing"."""

    def __init__(self, path: object, fault: str) -> None:
        super().__init__("damaged-output", f"{path} {fault}")


class TransientError(StepError):
    """A failure that may pass by itself, so the job script starts the step again."""

    exit_status = RETRY_STATUS


class StopRequestedError(StepError):
    """The step was told to stop and has saved its work. Running it again continues."""

    exit_status = RETRY_STATUS

    def __init__(self) -> None:
        super().__init__("stopped", "told to stop before the end; finished work is saved")


class BrokenRowError(Exception):
    """This row cannot be used. It is reported, counted and skipped."""


@contextmanager
def few_suggestions() -> Iterator[None]:
    """Within it, only the first misspelt words get a suggestion, since thousands take minutes."""
    token = _comparisons_left.set(_MOST_COMPARISONS)
    try:
        yield
    finally:
        _comparisons_left.reset(token)


def closest(word: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    """The known word that `word` most likely stands for."""
    left = _comparisons_left.get()
    if left < 0:
        return None
    by_lower = {name.lower(): name for name in known}
    _comparisons_left.set(left - len(by_lower))
    matches = get_close_matches(word.lower()[:200], by_lower, n=1, cutoff=cutoff)
    if matches:
        return by_lower[matches[0]]
    return None


def did_you_mean(word: str, known: Iterable[str], otherwise: str = "") -> str:
    match = closest(word, known)
    if match:
        return f"did you mean {match}?"
    return otherwise


def counted(count: int, thing: str) -> str:
    """For a message: `1 node`, or `2 nodes`."""
    if count == 1:
        return f"{count} {thing}"
    return f"{count} {thing}s"
