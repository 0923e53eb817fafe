"""A serving engine's processes, on the head node and on the workers."""
