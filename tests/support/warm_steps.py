"""A server that has imported torch and transformers, and forks each step that a job starts.

A tiny step spends nine tenths of its time on those imports. The step still runs the run's own copy
of the code, with the job's variables and log, and it dies with the process that stands in for it.
It is for models in a local folder, since the Hub's client reads its settings on import.
"""

import gc
import importlib
import json
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
import tempfile
import traceback
from contextlib import contextmanager, suppress
from pathlib import Path

_IMPORTED = (
    *("torch._dynamo", "torch.distributed.checkpoint.state_dict", "torch.distributed.fsdp"),
    *("accelerate", "safetensors.torch", "transformers.models.llama.modeling_llama"),
    *("transformers.models.auto.modeling_auto", "transformers.models.auto.tokenization_auto"),
    *("transformers.models.auto.processing_auto", "pydantic.main", "jinja2", "yaml"),
)


def _run_step(start, files):
    os.setsid()
    for number, file in enumerate(files):
        os.dup2(file, number)
    os.chdir(start["cwd"])
    os.umask(start["umask"])
    os.environ.clear()
    os.environ.update(start["env"])
    sys.path[:0] = os.environ["PYTHONPATH"].split(os.pathsep)
    sys.argv[1:] = start["argv"]
    try:
        runpy.run_module("common.steps", run_name="__main__", alter_sys=True)
    except SystemExit as ending:
        if isinstance(ending.code, str):
            print(ending.code, file=sys.stderr)
            return 1
        return ending.code or 0
    except BaseException:
        traceback.print_exc()
    return 1


def _mind(link):
    """Run one step, and pass signals to it, until it or its stand-in ends."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    message, files, *_ = socket.recv_fds(link, 2**20, 3)
    step = os.fork()
    if not step:
        status = 1
        try:
            status = _run_step(json.loads(message), files)
        finally:
            os._exit(status)
    ending = os.pidfd_open(step)
    while ending not in select.select([link, ending], [], [])[0]:
        said = link.recv(1)
        os.kill(step, said[0] if said else signal.SIGKILL)
        if not said:
            break
    link.send(str(os.waitstatus_to_exitcode(os.waitpid(step, 0)[1])).encode())


def _serve(listener):
    for name in _IMPORTED:
        importlib.import_module(name)
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        with listener.accept()[0] as link:
            if not os.fork():
                with suppress(BaseException):
                    _mind(link)
                os._exit(0)


@contextmanager
def warm_steps():
    """Gives the variables with which a launcher's jobs use the server."""
    with (
        tempfile.TemporaryDirectory() as folder,
        socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener,
    ):
        listener.bind(f"{folder}/steps")
        listener.listen(64)
        server = subprocess.Popen(
            [sys.executable, "-Pu", __file__, str(listener.fileno())],
            pass_fds=[listener.fileno()],
            env=os.environ | {"OMP_NUM_THREADS": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"},
        )
        try:
            yield {"WARM_STEPS": f"{folder}/steps", "PYTHONPATH": f"{Path(__file__).parent}/warm"}
        finally:
            server.kill()
            server.wait()


if __name__ == "__main__":
    _serve(socket.socket(fileno=int(sys.argv[1])))
