"""A thread for light tensor work beside the main one."""

from concurrent.futures import ThreadPoolExecutor

import torch


def _use_one_core() -> None:
    # torch gives a thread the process's count at its first use, which would undo the next line.
    torch.get_num_threads()
    torch.set_num_threads(1)


def side_thread(name: str) -> ThreadPoolExecutor:
    """Its operators use one core.

    A second team of OpenMP threads would outnumber the cores. Every team then sleeps between two
    operators, even while the other is idle, and on a virtual machine waking is slow.
    """
    cores, thread = torch.get_num_threads(), ThreadPoolExecutor(1, name)
    thread.submit(_use_one_core).result()
    # That also set the count for threads yet to start.
    torch.set_num_threads(cores)
    return thread
