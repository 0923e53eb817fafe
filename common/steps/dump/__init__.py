"""Store the target's hidden states for each conversation."""
