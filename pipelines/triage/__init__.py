"""Why a run failed and what fixes it, and the record of outcomes behind TRIAGE.md."""
