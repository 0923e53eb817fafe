"""Gemma 4's assistant: a small model whose layers attend to the target's keys and values."""
