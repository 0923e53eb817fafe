"""Checks: small functions from a plan to findings. `table` lists them."""
