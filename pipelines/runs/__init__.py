"""Runs: start, watch, resume, reuse and clean them."""
