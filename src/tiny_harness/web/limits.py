"""Refusals that are decided before the store is touched."""

import math
import re
import time
from collections import Counter
from collections.abc import Mapping
from typing import Literal, NamedTuple

from pydantic_core import from_json
from starlette.requests import Request
from starlette.responses import JSONResponse

from tiny_harness.config.addresses import is_loopback
from tiny_harness.json_size import VALUE_BYTES, depth, punctuation
from tiny_harness.telemetry.logs import get_logger

log = get_logger(__name__)

MAX_NESTING = 32
MAX_VALUES = 50_000
_WARNINGS_A_MINUTE = 10

# No name server has a say in where these lead: an IP address, or localhost and the names under it.
_FIXED_HOST = re.compile(r"[0-9.]*|\[[0-9a-f:.]+\]|([\w.-]+\.)?localhost\.?")
_PORT = re.compile(r":[0-9]*$")
_PARSE_ERROR, _INVALID_REQUEST, _CONTENT_TYPE_NOT_SUPPORTED = -32700, -32600, -32005
_STATUS_NAMES = {
    401: "UNAUTHENTICATED",
    403: "PERMISSION_DENIED",
    404: "NOT_FOUND",
    409: "ABORTED",
    410: "FAILED_PRECONDITION",
    429: "RESOURCE_EXHAUSTED",
    500: "INTERNAL",
    503: "UNAVAILABLE",
}


class Caller(NamedTuple):
    kind: Literal["participant", "address"]
    name: str


class Refusal(Exception):
    def __init__(
        self, status: int, message: str, retry_after: int | None = None, headers: Mapping[str, str] = {}
    ) -> None:
        error = {"code": status, "status": _STATUS_NAMES.get(status, "INVALID_ARGUMENT"), "message": message}
        wait = {"Retry-After": str(retry_after)} if retry_after else {}
        self.status, self.message, self.headers = status, message, {**headers, **wait}
        self.response = JSONResponse({"error": error}, status, self.headers)


class _BadBody(Refusal):
    """In the form of the binding that was called. Only JSON-RPC's path ends in a slash."""

    def __init__(self, request: Request, status: int, rpc_code: int, message: str) -> None:
        super().__init__(status, message)
        if request.scope["path"].endswith("/"):
            answer = {"jsonrpc": "2.0", "id": None, "error": {"code": rpc_code, "message": message}}
            self.response = JSONResponse(answer, 200 if status == 400 else status)


class Warnings:
    """Logs who is held back: each once a minute, and only a few of them, so that a flood stays out of it."""

    def __init__(self) -> None:
        self._named: set[str] = set()
        self._window_ends = 0.0

    def warn(self, who: str, reason: str) -> None:
        if (now := time.monotonic()) >= self._window_ends:
            self._named.clear()
            self._window_ends = now + 60
        if who not in self._named and len(self._named) < _WARNINGS_A_MINUTE:
            self._named.add(who)
            log.warning("throttling %s: %s", who, reason)


class RateLimit:
    """Counts in windows of a minute. All are forgotten together, so no timer is needed to bound memory."""

    def __init__(self, per_minute: int) -> None:
        self._per_minute = per_minute
        self._counts = Counter[Caller]()
        self._window_ends = 0.0

    def count(self, caller: Caller) -> None:
        now = time.monotonic()
        if now >= self._window_ends:
            self._counts.clear()
            self._window_ends = now + 60
        self._counts[caller] += 1
        if self._counts[caller] > self._per_minute:
            wait = math.ceil(self._window_ends - now)
            raise Refusal(429, f"Over {self._per_minute} requests a minute. Try again in {wait} s.", wait)


def require_local_host(request: Request) -> None:
    """A web page whose own name has been pointed at this machine could otherwise call as anyone."""
    host = _PORT.sub("", request.headers.get("host", "").lower())
    # The address that the connection came to. A client that calls the app with no socket puts its name here.
    server: str = (request.scope.get("server") or ("",))[0]
    is_neighbours_name = "." not in host and not is_loopback(
        server
    )  # Such as a container's. Nobody sells it.
    if not (_FIXED_HOST.fullmatch(host) or host == server or is_neighbours_name):
        raise Refusal(
            403,
            f"This agent's public URL is on loopback, so it does not answer to the host {host:.100}. "
            "To reach it by that name, set --base-url or [server] base_url.",
        )


def checked_weight(request: Request, body: bytes) -> int:
    """The weight of a body that is plain JSON within the limits."""
    # Any other type could be posted by a foreign web page without a preflight.
    media_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    if media_type not in ("application/json", "application/a2a+json"):
        message = "The Content-Type must be application/json or application/a2a+json."
        raise _BadBody(request, 415, _CONTENT_TYPE_NOT_SUPPORTED, message)
    marks = punctuation(body)
    if depth(marks) > MAX_NESTING:
        message = f"The JSON is nested deeper than the limit of {MAX_NESTING} levels. Flatten it."
        raise _BadBody(request, 400, _INVALID_REQUEST, message)
    if len(marks) > MAX_VALUES:
        message = f"The JSON is over the limit of {MAX_VALUES} values. Send less, or send the data as text."
        raise _BadBody(request, 400, _INVALID_REQUEST, message)
    try:
        # The SDK's parser lets NaN and lone surrogates in, and then cannot write them out.
        from_json(body, allow_inf_nan=False)
    except ValueError as error:
        raise _BadBody(request, 400, _PARSE_ERROR, f"The body is not valid JSON: {error}.") from None
    return len(body) + VALUE_BYTES * len(marks)
