"""The A2A client, as both an agent and the command line use it."""

import functools
import ssl

import httpx
from a2a import types as a2a
from a2a.client import Client, ClientConfig, ClientFactory

from tiny_harness.peers.answers import take_answer

_MAX_REDIRECTS = 5


@functools.cache
def tls_context() -> ssl.SSLContext:
    """Shared, as each one costs tens of milliseconds and a megabyte."""
    return httpx.create_ssl_context()


def open_http(
    headers: httpx.Headers, timeout: httpx.Timeout, *, bounded: bool, use_proxy: bool = True
) -> httpx.AsyncClient:
    """With `bounded`, it reads no more of an answer than an agent can afford."""
    headers["Accept-Encoding"] = "identity"
    return httpx.AsyncClient(
        headers=headers,
        verify=tls_context(),
        event_hooks={"response": [functools.partial(take_answer, bounded=bounded)]},
        follow_redirects=True,
        max_redirects=_MAX_REDIRECTS,
        trust_env=use_proxy,
        timeout=timeout,
        limits=httpx.Limits(max_connections=None, max_keepalive_connections=8),
    )


def connect(http: httpx.AsyncClient, card: a2a.AgentCard, *, streaming: bool) -> Client:
    """A send that does not stream returns at once. Raises ValueError if the card has no binding of ours."""
    config = ClientConfig(
        streaming=streaming,
        polling=not (streaming and card.capabilities.streaming),
        httpx_client=http,
        supported_protocol_bindings=["JSONRPC", "HTTP+JSON"],
        # Some servers need this field, and some refuse a list that has none of their own types.
        accepted_output_modes=[
            *dict.fromkeys(["text/plain", "application/json", *card.default_output_modes])
        ],
    )
    return ClientFactory(config).create(card)
