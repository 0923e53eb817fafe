"""Fast decoding on a CPU: packed weights, and a Llama layer in few operators."""
