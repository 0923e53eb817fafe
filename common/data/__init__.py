"""Prompts, conversations, hidden states, and the folders that hold them."""
