"""Have the target answer prompts, turn by turn: the query, and what the benchmark shares."""
