"""A seeded campaign of faults against whole runs on real Slurm: `python -m tests.campaign`."""
