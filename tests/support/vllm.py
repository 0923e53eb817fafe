"""A real vLLM on the CPU, in the environment that tests/cluster/cpu-vllm makes."""

import os
from pathlib import Path

import pytest

ON_A_CPU = {
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    # These spare a server most of the time that it takes to start.
    "VLLM_WORKER_MULTIPROC_METHOD": "fork",
    "TORCH_COMPILE_DISABLE": "1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
}


@pytest.fixture(scope="session")
def vllm():
    """The folder of its programs."""
    if not os.environ.get("DRAFTLINE_TEST_VLLM"):
        pytest.skip("needs a vLLM: see docs/development.md")
    return Path(os.environ["DRAFTLINE_TEST_VLLM"], "bin")
