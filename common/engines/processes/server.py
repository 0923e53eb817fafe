"""A server's processes on one node. They never outlive the step, however that ends."""

import os
import random
import signal
import socket
import subprocess
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from ...credentials import SERVER_KEY_VARIABLE
from ...errors import StepError
from .output import ServerOutput
from .program import Program

LOOPBACK = "127.0.0.1"
KEY_CHECK = ("--middleware", "draftline_key_check.KeyCheck")
"""The flag with which a server that is built on Starlette wants the key on every route."""
_KEY_CHECK_FOLDER = Path(__file__).with_name("in_server")
_GRACE_SECONDS = 10
# The step holds this shell's input open. If the step is killed, the input ends.
_GUARD = 'read -r _; kill -s KILL -- "-$1"; [ -z "$2" ] || rm -rf -- "$2"'


@dataclass(frozen=True)
class Command:
    """Without `--host` and `--port`: each node chooses its own."""

    program: Program
    words: list[str]
    environment: dict[str, str] = field(default_factory=dict)
    """Defaults, which the job's own variables override."""
    folder: str = ""
    """A temporary one of the server's, to remove if the step is killed."""
    devices: str | None = None


def free_port() -> int:
    """Below those that the kernel hands out, since a server binds it only much later."""
    while True:
        port = random.SystemRandom().randrange(20000, 32000)
        with socket.socket() as probe, suppress(OSError):
            probe.bind((LOOPBACK, port))
            return port


def _ending(status: int) -> str:
    if status < 0:
        return f"was killed by signal {-status}"
    return f"exited with status {status}"


class ServerProcess:
    def __init__(self, command: Command, key: str = "") -> None:
        """With a `key`, the server answers only those who have it."""
        self.name, port = command.program.name, free_port()
        self.url = f"http://{LOOPBACK}:{port}"
        paths = [str(_KEY_CHECK_FOLDER), *filter(None, [os.environ.get("PYTHONPATH")])]
        own = {"PYTHONPATH": os.pathsep.join(paths)}
        if key:
            own |= dict.fromkeys((SERVER_KEY_VARIABLE, "VLLM_API_KEY"), key)
        if command.devices:
            own["CUDA_VISIBLE_DEVICES"] = command.devices
        self._process = subprocess.Popen(
            [*command.program.argv, *command.words, "--host", LOOPBACK, "--port", str(port)],
            env={"DO_NOT_TRACK": "1"} | command.environment | dict(os.environ) | own,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        self._guard = subprocess.Popen(
            ["sh", "-c", _GUARD, "draftline-guard", str(self._process.pid), command.folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        assert self._process.stdout
        self.output = ServerOutput(self._process.stdout)

    def check(self, when: str, patience: float = 0) -> None:
        """Fail with the server's own error if it has ended, or ends within `patience` seconds."""
        try:
            status = self._process.wait(patience)
        except subprocess.TimeoutExpired:
            return
        self.output.wait_for_end(1)
        raise StepError(
            "server-died", f"the {self.name} server {_ending(status)} {when}. {self.output.cause}"
        )

    def stop(self) -> None:
        self.output.muted = True
        self._process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_GRACE_SECONDS)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        # The next server needs the GPUs' memory.
        self.output.wait_for_end(_GRACE_SECONDS)
        self._guard.kill()
        self._guard.communicate()
