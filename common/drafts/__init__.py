"""Draft algorithms. Each is a folder, and a line in `table`."""
