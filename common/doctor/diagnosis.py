"""What the doctor finds. docs/doctor.md lists the causes."""

from dataclasses import dataclass


@dataclass(frozen=True)
class DraftFault:
    cause: str
    """A short name for the kind of fault."""
    text: str
    fix: str
    is_note: bool = False
    """Whether it would only matter with another engine, or on other traffic."""
    acceptance_before: float | None = None
    acceptance_after: float | None = None
    """With the fix, if a trial has measured that."""
