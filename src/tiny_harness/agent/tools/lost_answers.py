"""Which exceptions of a Python tool leave open whether it had its effect.

They are told by name, so that no HTTP or database library has to be imported, and others of the kind count
too. A refused connection is among them: it may have been the tool's second request.
"""

import errno
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import cast

from tiny_harness.agent.tools.tool import OutcomeUnknown, ToolError

_LOST = re.compile(
    r"Timeout|TimedOut|DeadlineExceeded|Cancelled|Connect|Disconnect|Transport|Network|Protocol|Unavailable"
    r"|Incomplete(Read|Message)|ChunkedEncoding|ClientPayload|BadStatusLine|SSL|URLError|OperationalError"
    r"|BrokenResource|EndOfStream|RetryError|DecodingError"
)
_HALF_READ = re.compile(r"EOFError|JSONDecodeError")
"""These may as well be about the tool's input, so a tool that catches one is believed."""
_NETWORK_ERRNOS = (
    errno.EHOSTDOWN,
    errno.EHOSTUNREACH,
    errno.ENETDOWN,
    errno.ENETRESET,
    errno.ENETUNREACH,
    errno.ENOTCONN,
)


def is_lost_answer(error: BaseException) -> bool:
    """Also if the error only wraps one, or says that a server or a gateway failed."""
    return bool(_HALF_READ.search(type(error).__name__)) or any(map(_is_lost, _chain(error, seen=set())))


def _is_lost(error: BaseException) -> bool:
    if isinstance(error, ToolError):  # A name such as RoomUnavailable says nothing of a connection.
        return isinstance(error, OutcomeUnknown)
    if status := _http_status(error):
        return status == 408 or status >= 500
    if isinstance(error, OSError) and error.errno in _NETWORK_ERRNOS:
        return True
    return any(_LOST.search(kind.__name__) for kind in type(error).__mro__)


def _http_status(error: BaseException) -> int | None:
    """The status of a failure, where httpx, requests, aiohttp, urllib, Stripe and botocore keep it."""
    with suppress(Exception):  # Any of these may be a property that raises.
        response: object = getattr(error, "response", None)
        names = ("status_code", "status", "http_status")
        found: list[object] = [getattr(holder, name, None) for holder in (error, response) for name in names]
        match response:
            case {"ResponseMetadata": {"HTTPStatusCode": int(status)}}:
                found.append(status)
            case _:
                pass
        return next((status for status in found if isinstance(status, int) and 400 <= status < 600), None)
    return None


def _chain(error: BaseException, seen: set[int]) -> Iterator[BaseException]:
    seen.add(id(error))
    yield error
    members = (
        cast(BaseExceptionGroup[BaseException], error).exceptions
        if isinstance(error, BaseExceptionGroup)
        else ()
    )
    for inner in (error.__cause__, error.__context__, *members):
        if inner and id(inner) not in seen:
            yield from _chain(inner, seen)
