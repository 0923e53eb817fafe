"""TensorRT-LLM. Written from its source and docs; it has never run for real."""
