"""Plans, findings, states and verdicts as text or JSON, for several commands."""
