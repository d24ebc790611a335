"""The protocols besides A2A. Each is a folder here, which is imported only if an agent turns it on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import import_module

from pydantic import JsonValue
from starlette.routing import Route

from tiny_harness.config import Settings
from tiny_harness.web.gate import ErrorForm

ROSTER = "tiny_harness.roster"
"""In the ASGI scope of a request to the root of `supervise`: the settings of all who speak its protocol."""


@dataclass(frozen=True)
class Protocol:
    """What each folder offers, as `PROTOCOL`."""

    label: str
    path: str
    """Of the URL that a client is given."""
    routes: Sequence[Route]
    error: ErrorForm
    addressees: Callable[[JsonValue, Sequence[str]], Sequence[str]] | None = None
    """Which of these agents a request's body is for. Without it, the protocol is not served at the root."""


def protocols_of(settings: Settings) -> list[Protocol]:
    names = dict.fromkeys(name.replace("-", "_") for name in settings.server.protocols)
    return [import_module(f"{__name__}.{name}").PROTOCOL for name in names]
