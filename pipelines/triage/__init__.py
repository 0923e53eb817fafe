"""Why a run failed and what mends it, and the record of outcomes behind TRIAGE.md."""
