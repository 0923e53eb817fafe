"""Regenerate the assistant turns of a prompt set with the target."""
