"""One try at a webhook, and when to make the next."""

from collections.abc import Awaitable

import anyio
import httpx

from tiny_harness.peers.client import tls_context
from tiny_harness.push.addresses import Forbidden
from tiny_harness.telemetry.logs import get_logger

log = get_logger(__name__)

MAX_ATTEMPTS = 12
IDLE_SECONDS = 5
"""How often a sender looks for what other processes have left to deliver."""
_MAX_BACKOFF_SECONDS = 600
_POST_SECONDS = 10


async def attempt(what: str, posting: Awaitable[int], failures: int) -> float | None:
    """The seconds until the next try, or None if there is to be none."""
    try:
        with anyio.fail_after(_POST_SECONDS):
            status = await posting
        if httpx.codes.is_success(status):
            return None
        cause = f"HTTP {status}"
    except Forbidden as refusal:
        log.warning("%s was not sent: %s", what, refusal)
        return None
    except Exception as error:  # One caller's odd URL must not end everybody's deliveries.
        cause = type(error).__name__
    if failures + 1 < MAX_ATTEMPTS:
        return min(2**failures, _MAX_BACKOFF_SECONDS)
    log.warning("%s was given up after %d attempts: %s", what, MAX_ATTEMPTS, cause)
    return None


async def post(request: httpx.Request) -> int:
    """A bare transport follows no redirect, keeps no cookie and reads no body."""
    async with httpx.AsyncHTTPTransport(verify=tls_context()) as transport:
        response = await transport.handle_async_request(request)
        await response.aclose()
    return response.status_code
