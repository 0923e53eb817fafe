"""Expected failures of a step. They are printed once, at the edge, without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches

RETRY_STATUS = 75


class StepError(Exception):
    """A failure whose message tells the user what to do. `code` names its kind."""

    exit_status = 1

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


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


def closest(word: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    """The known word that `word` most likely stands for."""
    by_lower = {name.lower(): name for name in known}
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
