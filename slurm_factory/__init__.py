"""Where to run: cluster profiles, job scripts, and the Slurm and local executors."""
