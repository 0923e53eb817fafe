"""Take the target's hidden states, for a dump or for online training."""
