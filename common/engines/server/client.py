"""Many HTTP requests at once, for a synchronous caller. Transient errors are retried."""

import asyncio
import json
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import aiohttp

Result = TypeVar("Result")
Reader = Callable[[aiohttp.ClientResponse], Awaitable[Result]]

_TRANSIENT_STATUSES = {408, 425, 429, 500, 502, 503, 504}
_FIRST_PAUSE_SECONDS = 0.25
_LONGEST_PAUSE_SECONDS = 30
_QUOTED = 500
_MESSAGE_KEYS = ("error", "message", "detail")


class RequestRefusedError(Exception):
    """The server rejects the request itself, so that asking again is of no use."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(f"HTTP {status}: {message}")
        self.status = status


class UnansweredError(Exception):
    """A transient failure."""

    def __init__(self, message: str, pause: float = 0) -> None:
        super().__init__(message)
        self.pause = pause


def _message(body: Any) -> str:
    """Servers nest an error's text under `error`, `message` or `detail`."""
    if isinstance(body, dict):
        for key, value in body.items():
            if key in _MESSAGE_KEYS:
                return _message(value)
    return " ".join(str(body).split())[:_QUOTED]


def _failure(status: int, body: Any, pause: str = "") -> Exception:
    if status in _TRANSIENT_STATUSES:
        return UnansweredError(f"HTTP {status}: {_message(body)}", int(pause.isdigit() and pause))
    return RequestRefusedError(status, _message(body))


def _json(text: bytes) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text.decode(errors="replace")


async def whole(response: aiohttp.ClientResponse) -> Any:
    return _json(await response.read())


async def events(response: aiohttp.ClientResponse) -> AsyncIterator[dict[str, Any]]:
    """Server-sent events. One that echoes a long prompt is longer than aiohttp's lines may be."""
    rest = b""
    async for chunk in response.content.iter_any():
        *lines, rest = (rest + chunk).split(b"\n")
        for event in (_json(line[5:]) for line in lines if line.startswith(b"data:")):
            if not isinstance(event, dict):
                continue
            error = event.get("error")
            if isinstance(error, dict) and isinstance(error.get("code"), int):
                raise _failure(error["code"], error)
            if error:
                raise _failure(500, error)
            yield event


def _proxy(url: str) -> str | None:
    parts = urlsplit(url)
    host = parts.hostname or ""
    is_here = host in ("localhost", "::1") or host.startswith("127.")
    if is_here or proxy_bypass(host):
        return None
    return getproxies().get(parts.scheme)


class Client:
    def __init__(self, url: str, api_key: str | None, attempts: int) -> None:
        self._url, self._attempts = url, attempts
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self._session = self._run(self._open(api_key)).result()

    def _run(self, work: Coroutine[Any, Any, Result]) -> Future[Result]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    async def _open(self, api_key: str | None) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(
            # The caller bounds the requests, and the step's watchdog their time.
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=30),
            headers={"Authorization": f"Bearer {api_key}"} if api_key else {},
            proxy=_proxy(self._url),
        )

    def send(
        self, path: str, body: object, read: Reader[Result], retry: bool = True
    ) -> Future[Result]:
        """A POST, or with no body a GET. `read` runs in the client's thread, anew on each try."""
        return self._run(self._persist(path, body, read, self._attempts if retry else 1))

    async def _persist(self, path: str, body: object, read: Reader[Result], tries: int) -> Result:
        for attempt in range(tries - 1):
            try:
                return await self._once(path, body, read)
            except UnansweredError as error:
                pause = max(error.pause, _FIRST_PAUSE_SECONDS * 2**attempt)
            await asyncio.sleep(min(pause, _LONGEST_PAUSE_SECONDS))
        return await self._once(path, body, read)

    async def _once(self, path: str, body: object, read: Reader[Result]) -> Result:
        method = "POST"
        if body is None:
            method = "GET"
        try:
            async with self._session.request(method, self._url + path, json=body) as response:
                if response.status >= 300:
                    pause = response.headers.get("Retry-After", "")
                    raise _failure(response.status, await whole(response), pause)
                return await read(response)
        except (aiohttp.ClientError, TimeoutError) as error:
            raise UnansweredError(str(error) or type(error).__name__) from None

    async def _shut(self) -> None:
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)
        await self._session.close()

    def close(self) -> None:
        self._run(self._shut()).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
