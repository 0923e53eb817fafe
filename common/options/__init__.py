"""Declare a step's options once; the job, the dry run, `--help` and the docs read that."""
