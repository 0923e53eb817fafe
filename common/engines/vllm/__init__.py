"""vLLM, as a server that the step starts, or as one that runs already."""
