"""The other nodes of a job. Only the first runs the step; they run their part of its servers.

The first node sends each a line of JSON: a command to start, or null to stop it. A node answers a
stop with a line, and leaves when the connection ends.
"""

import json
import select
import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, field

from ...errors import StepError
from ..program import Program
from .process import LOOPBACK, Command, ServerProcess

# A node may still be pulling its container image.
_GATHER_SECONDS = 1800
_STOP_SECONDS = 60


def _read_line(link: socket.socket) -> bytes:
    """Unbuffered, so that `select` sees all that is left. Empty once the other side is gone."""
    line = bytearray()
    with suppress(OSError):
        while not line.endswith(b"\n") and (byte := link.recv(1)):
            line += byte
    return bytes(line) if line.endswith(b"\n") else b""


def _send(link: socket.socket, message: object) -> None:
    # A node that has gone has said why, and srun is ending the others.
    with suppress(OSError):
        link.sendall(json.dumps(message).encode() + b"\n")


@dataclass(frozen=True)
class Crew:
    head: str = LOOPBACK
    links: Sequence[socket.socket] = field(default_factory=tuple)

    @property
    def nodes(self) -> int:
        return len(self.links) + 1

    def start(self, commands: Sequence[Command]) -> None:
        """For the second node onwards. With fewer commands, the last nodes stay idle."""
        for link, command in zip(self.links, commands, strict=False):
            _send(link, asdict(command))

    def stop(self) -> None:
        for link in self.links:
            _send(link, None)
        for link in self.links:
            _read_line(link)


def _listening_address(head: str) -> str:
    """Debian gives a machine's own name an address that no other node can reach."""
    address = socket.gethostbyname(head)
    return "" if address == "127.0.1.1" else address


def _late(who: str) -> StepError:
    return StepError("server-timeout", f"{who} within {_GATHER_SECONDS // 60} minutes")


@contextmanager
def gathering(head: str, port: int, nodes: int) -> Iterator[Crew]:
    """On the first node."""
    if nodes == 1:
        yield Crew()
        return
    links: dict[int, socket.socket] = {}
    with ExitStack() as opened:
        with socket.create_server((_listening_address(head), port), backlog=nodes) as listener:
            listener.settimeout(_GATHER_SECONDS)
            while len(links) < nodes - 1:
                try:
                    link = opened.enter_context(listener.accept()[0])
                except TimeoutError:
                    raise _late(f"only {len(links) + 1} of {nodes} nodes started") from None
                link.settimeout(_STOP_SECONDS)
                if (rank := _read_line(link).strip()).isdigit() and 0 < int(rank[:9]) < nodes:
                    links[int(rank)] = link
        yield Crew(head, [links[rank] for rank in sorted(links)])


def _connect(head: str, port: int) -> socket.socket:
    deadline = time.monotonic() + _GATHER_SECONDS
    while time.monotonic() < deadline:
        with suppress(OSError):
            return socket.create_connection((head, port), _STOP_SECONDS)
        time.sleep(0.5)
    raise _late(f"the first node, {head}, did not answer on port {port}")


def follow(head: str, port: int, rank: int) -> None:
    """On every other node, until the first is done."""
    with _connect(head, port) as link, ExitStack() as running:
        _send(link, rank)
        server = None
        while True:
            if not select.select([link], [], [], 0.2)[0]:
                if server:
                    server.check(f"on node {rank}")
            elif not (line := _read_line(link)):
                return
            elif order := json.loads(line):
                server = ServerProcess(Command(**order | {"program": Program(**order["program"])}))
                running.callback(server.stop)
            else:
                running.close()
                server = None
                _send(link, "")
