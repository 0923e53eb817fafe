"""Training samples: token ids with their hidden states, in memory and on disk."""
