"""Engines run the target. Each is a module with an `Engine`, and a line in `table`."""
