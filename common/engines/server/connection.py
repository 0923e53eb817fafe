"""A server that answers: one of ours, with its processes, or someone else's at a URL."""

import shlex
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from ...errors import RETRY_STATUS, StepError
from ..launch import Launch
from ..processes.server import Command, ServerProcess
from .client import Client, RequestRefusedError, Result, UnansweredError, whole

_LOOK_SECONDS = 0.2
# With doubling pauses: 4 s for a server of ours, which is either well or lost, and 2 min at a URL.
_OWN_ATTEMPTS, _URL_ATTEMPTS = 5, 11
_WORKING = "while it had requests"


class UnreachableError(StepError):
    exit_status = RETRY_STATUS


@dataclass(frozen=True)
class Connection:
    name: str
    """Of the server, for messages."""
    client: Client
    process: ServerProcess | None = None

    def finished(
        self, futures: Collection[Future[Result]], meanwhile: Callable[[], None] = lambda: None
    ) -> set[Future[Result]]:
        """Wait for at least one, but not for a server that has died."""
        while True:
            done, _ = wait(futures, _LOOK_SECONDS, FIRST_COMPLETED)
            meanwhile()
            if done:
                return done
            self.check()

    def check(self, patience: float = 0) -> None:
        if self.process:
            self.process.check(_WORKING, patience)

    def result(self, future: Future[Result]) -> Result:
        """A `RequestRefusedError` is left to the caller, which may have another way."""
        self.finished([future])
        try:
            return future.result()
        except UnansweredError as error:
            if self.process is None:
                said = f"{self.name} gave no answer in repeated tries: {error}"
                raise UnreachableError("server-unreachable", said) from None
            self.check(patience=2)
            said = f"{self.name} no longer answers ({error}). {self.process.output.cause}"
            raise StepError("server-died", said) from None

    def ask(self, path: str, body: object = None) -> Any:
        return self.result(self.client.send(path, body, whole))

    @contextmanager
    def explaining_refusals(self) -> Iterator[None]:
        try:
            yield
        except RequestRefusedError as error:
            said = f"{self.name} refuses our request with {error}."
            if error.status in (401, 403):
                said += " Set OPENAI_API_KEY in the task's environment."
            raise StepError("server-refused", said) from None


def _await_health(client: Client, process: ServerProcess, seconds: float | None) -> None:
    began = time.monotonic()
    asked = client.send("/health", None, whole, retry=False)
    while True:
        process.check("while starting", _LOOK_SECONDS)
        if asked.done():
            with suppress(UnansweredError, RequestRefusedError):
                asked.result()
                print(f"the {process.name} server is ready after {time.monotonic() - began:.0f} s")
                return
            asked = client.send("/health", None, whole, retry=False)
        if seconds and time.monotonic() - began > seconds:
            raise StepError(
                "server-timeout",
                f"the {process.name} server was not ready within {seconds:g} s. If it is only "
                f"slow, raise --startup-timeout or VLLM_STARTUP_TIMEOUT. {process.output.cause}",
            )


@contextmanager
def serving(launch: Launch, commands: Sequence[Command], api_key: str) -> Iterator[Connection]:
    """`commands` has one for each node that takes part, this one first."""
    own, *others = commands
    said = shlex.join(own.words)
    print(f"starting {own.program.name} on {len(commands)} of {launch.workers.nodes} nodes: {said}")
    with ExitStack() as stack:
        process = ServerProcess(own, api_key)
        stack.callback(process.stop)
        stack.callback(launch.workers.stop)
        stack.callback(setattr, process.output, "muted", True)
        launch.workers.start(others)
        client = Client(process.url, api_key, _OWN_ATTEMPTS)
        stack.callback(client.close)
        _await_health(client, process, launch.startup_seconds)
        yield Connection(f"the {process.name} server", client, process)


@contextmanager
def visiting(url: str, api_key: str | None, is_ours: bool = False) -> Iterator[Connection]:
    """`is_ours`: another process of this job started it."""
    client = Client(url, api_key, _OWN_ATTEMPTS if is_ours else _URL_ATTEMPTS)
    try:
        yield Connection(f"the server at {url}", client)
    finally:
        client.close()
