"""Turn a node's one process into one per GPU."""

import os
import sys

from .job import Job, is_rank


def become_ranks(job: Job, argv: list[str]) -> None:
    """Hand this process over to torchrun, unless it is a rank already or the only one."""
    if is_rank(os.environ):
        return
    import torch

    processes = torch.cuda.device_count() or job.tasks_per_node
    if processes * job.nodes == 1:
        return
    meeting = ["--standalone", "--local-addr=127.0.0.1"]
    if job.nodes > 1:
        meeting = [
            f"--nnodes={job.nodes}",
            f"--node-rank={job.node_rank}",
            f"--master-addr={job.head}",
            f"--master-port={job.port}",
        ]
    python = [sys.executable, "-P", "-m"]
    torchrun = ["torch.distributed.run", f"--nproc-per-node={processes}", *meeting, "--no-python"]
    os.execv(sys.executable, [*python, *torchrun, "--", *python, str(__package__), *argv])
