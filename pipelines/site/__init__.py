"""From what Slurm says of a cluster to a profile for it."""
