"""Tell a transient failure of the Hugging Face Hub from a lasting one.

The Hub's client libraries wrap an HTTP error in others whose text has lost the status, so the
answer lies among an exception's causes. Classes are matched by name, because the clients use
requests, httpx or httpx2, depending on their release.
"""

import re
from collections.abc import Iterator

from .errors import TransientError

_TRANSIENT_STATUSES = (408, 429, *range(500, 600))
_CONNECTION_ERRORS = {
    "ChunkedEncodingError",
    "ClientConnectionError",
    "ClientPayloadError",
    "ConnectionError",
    "NetworkError",
    "RemoteProtocolError",
    "Timeout",
    "TimeoutError",
    "TimeoutException",
}
# Xet, which transfers the Hub's large files, is written in Rust, and its errors are only text.
_XET_STATUS = re.compile(r"HTTP status (?:client|server) error \((\d{3})")
_XET_CONNECTION = re.compile(r"error sending request|error decoding response body")


def _causes(error: BaseException) -> Iterator[BaseException]:
    """The exception and those that led to it, including any that `from None` hides."""
    seen: set[int] = set()
    cause: BaseException | None = error
    while cause is not None and id(cause) not in seen:
        seen.add(id(cause))
        yield cause
        cause = cause.__cause__ or cause.__context__


def http_status(error: BaseException) -> int | None:
    """The status of the Hub's last answer before `error`, if it answered."""
    for cause in _causes(error):
        response = getattr(cause, "response", None)
        status = getattr(response, "status_code", None) or getattr(cause, "status", None)
        if isinstance(status, int):
            return status
        in_text = _XET_STATUS.search(str(cause))
        if in_text:
            return int(in_text[1])
    return None


def transient_reason(error: BaseException) -> str | None:
    """Why the request failed, if the same request may succeed later. Otherwise None."""
    status = http_status(error)
    if status == 429:
        return "the Hub answered 429, too many requests. With HF_TOKEN set, it allows more"
    if status in _TRANSIENT_STATUSES:
        return f"the Hub answered {status}"
    causes = list(_causes(error))
    names = {kind.__name__ for cause in causes for kind in type(cause).__mro__}
    # These two are connection errors too, but only a change of settings ends them.
    if status or names & {"OfflineModeIsEnabled", "SSLCertVerificationError"}:
        return None
    if names & _CONNECTION_ERRORS or _XET_CONNECTION.search(str(error)):
        detail = str(causes[-1]) or type(causes[-1]).__name__
        return (
            f"the Hub did not answer ({detail}). If the nodes have no internet, set "
            "`offline: true` in the cluster's profile, and run `launch.py fetch`"
        )
    return None


def raise_if_transient(error: BaseException, what: str) -> None:
    """Raise the failure that has the job retried, if `error` may pass. `what` was asked for."""
    reason = transient_reason(error)
    if reason:
        raise TransientError("hub-unavailable", f"cannot get {what} for now: {reason}") from error


def lasting_reason(error: BaseException) -> str:
    """What to tell the user about a failure that a retry does not end."""
    status = http_status(error)
    if status in (401, 403):
        return (
            f"the server answered {status}. Check the name. A private or gated repository needs "
            f"an HF_TOKEN whose account has access. {error}"
        )
    if status == 404:
        return f"the server answered 404. Check the name. {error}"
    return str(error)
