"""Where a job enters `common`: from an entry script and its arguments to the work."""
