"""Which exceptions of a Python tool leave open whether it had its effect.

They are told by name, so that no HTTP or database library has to be imported, and others of the kind count
too. A refused connection is among them: it may have been the tool's second request.
"""

import re
from collections.abc import Iterator
from typing import cast

_LOST = re.compile(
    r"Timeout|TimedOut|DeadlineExceeded|Cancelled|Connect|Disconnect|Transport|Network|Protocol|Unavailable"
    r"|Incomplete(Read|Message)|ChunkedEncoding|ClientPayload|BadStatusLine|SSL|URLError|OperationalError"
    r"|BrokenResource|EndOfStream|OutcomeUnknown"
)


def is_lost_answer(error: BaseException) -> bool:
    """Also if the error only wraps one, or says that a server or a gateway failed."""
    return any(
        _is_server_error(each) or any(_LOST.search(kind.__name__) for kind in type(each).__mro__)
        for each in _chain(error, seen=set())
    )


def _is_server_error(error: BaseException) -> bool:
    holders = (error, getattr(error, "response", None))
    statuses = (getattr(holder, name, None) for holder in holders for name in ("status_code", "status"))
    return any(isinstance(status, int) and (status == 408 or 500 <= status < 600) for status in statuses)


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
