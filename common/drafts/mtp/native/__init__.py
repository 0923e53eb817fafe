"""The head that Qwen3.5 and 3.6 keep in their own checkpoint."""
