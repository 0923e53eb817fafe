"""One module for each command. A command parses and prints; `pipelines.runs` acts."""
