"""Train a draft on hidden states, and export it."""
