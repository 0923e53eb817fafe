"""Build the twin and the prompts of a rehearsal."""
