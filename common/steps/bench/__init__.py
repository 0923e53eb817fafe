"""Decode with the draft and its baselines, and measure them."""
