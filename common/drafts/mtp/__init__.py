"""Multi-token prediction: a target's own head, or a Gemma 4 assistant."""
