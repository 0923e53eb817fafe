"""Speed on a CPU: the faster matmul library, packed weights, and a lean Llama layer."""
