"""Middleware that a job's server loads, so that other users of its node cannot use it.

vLLM's own key leaves routes such as `/invocations` open, and TensorRT-LLM has none. This runs in
the server's Python, which may be another than the step's, so it stands alone in its folder.
"""

import hmac
import os
from typing import Any


class KeyCheck:
    """Refuses each request without the job's key, but for the one that asks if the server is up."""

    def __init__(self, app: Any) -> None:
        self._app = app
        self._wanted = f"Bearer {os.environ['DRAFTLINE_SERVER_KEY']}".encode()

    def _admits(self, scope: dict[str, Any]) -> bool:
        if scope["type"] == "lifespan" or scope["path"] == "/health":
            return True
        given = dict(scope["headers"]).get(b"authorization", b"")
        return hmac.compare_digest(given, self._wanted)

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        if self._admits(scope):
            await self._app(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        else:
            await send({"type": "http.response.start", "status": 401, "headers": []})
            await send({"type": "http.response.body", "body": b'{"error": "Unauthorized"}'})
