"""What runs the target. Each engine has an entry in `table.py`, and an `EngineModule`."""
