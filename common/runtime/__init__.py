"""A step's life inside a job: its share of the work, its ranks, its progress and its end."""
