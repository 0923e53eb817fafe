"""A server's output: passed on to the task's log, and read for the error that ended it."""

import re
import sys
import threading
import time
from collections import deque
from typing import IO

_LONGEST_LINE = 2**16
_QUOTED = 1000
# Older errors were survived, so they are not the cause.
_RECENT_SECONDS = 60
# vLLM lists some sixty of them at each start.
_ROUTE = b"] Route: /"
_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_PREFIX = re.compile(
    r"(\([\w ]+ pid=\d+\) |\[rank\d+\]: |(ERROR|CRITICAL) [\d: -]+ \[[^\]]+\] ?|\[[\d: -]+\w*\] )*"
)
_ERROR = re.compile(r"[\w.]*(Error|Exception)(: |$)|[\w. -]*: error: |.*: No module named ")
_ECHO = re.compile(
    r"See (root cause|stack trace) (above|for root)|EngineDeadError|CancelledError|"
    r"Engine core initialization failed|KeyboardInterrupt"
)


class ServerOutput:
    def __init__(self, stream: IO[bytes]) -> None:
        self.muted = False
        """Once a server is told to stop, its complaints would only mislead."""
        self._errors: deque[tuple[float, str]] = deque(maxlen=200)
        self._last: deque[str] = deque(maxlen=3)
        self._thread = threading.Thread(target=self._relay, args=(stream,), daemon=True)
        self._thread.start()

    def _relay(self, stream: IO[bytes]) -> None:
        with stream:
            while raw := stream.readline(_LONGEST_LINE):
                if not (self.muted or _ROUTE in raw):
                    line = raw.decode(errors="replace")
                    sys.stdout.write(line)
                    self._read(line)

    def _read(self, line: str) -> None:
        text = _PREFIX.sub("", _COLOUR.sub("", line), count=1).rstrip()[:_QUOTED]
        if _ERROR.match(text):
            self._errors.append((time.monotonic(), text))
        # pydantic says what is wrong on a later line.
        elif self._errors and text.startswith("  Value error, "):
            self._errors[-1] = (time.monotonic(), text.strip().partition(" [type=")[0])
        if text:
            self._last.append(text)

    def wait_for_end(self, seconds: float) -> None:
        """The stream ends when the last process of the server has."""
        self._thread.join(seconds)

    @property
    def cause(self) -> str:
        """Its first error: the later ones come from the processes that noticed."""
        errors = list(self._errors)
        recent = [text for at, text in errors if at > time.monotonic() - _RECENT_SECONDS]
        first = next((text for text in recent if not _ECHO.search(text)), None)
        if first:
            return f"Its first error: {first}"
        if self._last:
            return f"Its last lines: {' | '.join(self._last)}"
        return "It printed nothing."
