"""Train a draft on hidden states, and export its best checkpoint."""
