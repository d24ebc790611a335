"""Where a webhook may point. A caller names it, so it must not become a way into the private network."""

import ipaddress
import socket
from collections.abc import Collection
from functools import partial

import anyio
import anyio.to_thread
import httpx

from tiny_harness import registry

_RESOLVE_SECONDS = 3
_EMBEDS_IPV4 = [ipaddress.IPv6Network(prefix) for prefix in ("::ffff:0:0/96", "64:ff9b::/96", "::/96")]


class Forbidden(Exception):
    pass


async def checked_addresses(url: str, allowed_hosts: Collection[str]) -> list[str]:
    """Where to connect. Raises Forbidden, or OSError if the name does not resolve now."""
    try:
        target = httpx.URL(url)
        host = target.raw_host.decode()
    except (httpx.InvalidURL, ValueError):
        raise Forbidden("The webhook URL is not a valid URL.") from None
    if target.scheme not in ("http", "https") or not host or target.userinfo:
        raise Forbidden("The webhook URL must be http or https, with a host and without a user name.")
    if target.port is not None and not 0 < target.port < 2**16:
        raise Forbidden("The webhook URL's port must be from 1 to 65535.")
    if host in (allowed.lower() for allowed in allowed_hosts) or registry.receiver_of_push(url):
        return [host]
    with anyio.fail_after(_RESOLVE_SECONDS):
        # In a thread of its own. The event loop's few also look up every model's and peer's name.
        look_up = partial(socket.getaddrinfo, host.encode(), None, type=socket.SOCK_STREAM)
        found = await anyio.to_thread.run_sync(
            look_up, abandon_on_cancel=True, limiter=anyio.CapacityLimiter(1)
        )
    addresses = [str(entry[4][0]) for entry in found]
    if not all(map(_is_public, addresses)):
        raise Forbidden(
            f"The webhook host {host} is a loopback, private or link-local address. "
            "The operator can allow it in [server] push_allow_hosts."
        )
    return addresses


def _is_public(text: str) -> bool:
    address = ipaddress.ip_address(text)
    if isinstance(address, ipaddress.IPv6Address):
        if address.is_site_local:
            return False
        embedded = (
            ipaddress.IPv4Address(address.packed[-4:]) if any(address in n for n in _EMBEDS_IPV4) else None
        )
        address = embedded or address.sixtofour or address
    return address.is_global and not address.is_multicast
