"""How an agent is mounted on its host, and the public URL that follows from it."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from urllib.parse import quote, unquote, urlsplit

from starlette.applications import Starlette
from starlette.routing import BaseRoute, Mount, NoMatchFound, Route

from tiny_harness.config import Settings
from tiny_harness.config.addresses import is_loopback
from tiny_harness.errors import ConfigError
from tiny_harness.telemetry.context import acting_as
from tiny_harness.telemetry.logs import get_logger
from tiny_harness.web.identity import Resolver, exposed_default, missing_token
from tiny_harness.web.routes import RouteOptions, agent_routes
from tiny_harness.web.state import AgentState

log = get_logger(__name__)


class Mounting:
    def __init__(
        self, settings: Settings, prefix: str | None, agent: Callable[[], AgentState | None]
    ) -> None:
        self._settings, self._agent = settings, agent
        self._given = None if prefix is None else unquote(f"/{prefix.strip('/')}".rstrip("/"))
        self._found: str | None = None
        self._card_route = f"tiny-harness-card-{id(self)}"
        self._options: RouteOptions | None = None
        self._has_resolver = False

    def routes(self, resolver: Resolver | None, options: RouteOptions) -> list[Route]:
        self._options, self._has_resolver = options, resolver is not None
        if resolver is None and (warning := exposed_default(self._settings)):
            with acting_as(self._settings.agent.id):
                log.warning("%s", warning)
        return agent_routes(self._settings, self._agent, resolver, options, self._card_route)

    def takes_pushes(self) -> bool:
        """A worker has no routes, and counts on those of the process that serves."""
        return self._options is None or self._options.push

    def locate(self, app: Starlette) -> None:
        if self._options is None:
            return
        self._found = _prefix_of(self._card_route, app.routes)
        if self._found is None and self._given is None and not urlsplit(self._settings.base_url).path:
            log.warning(
                "the agent's routes were not found in the app, so its card says that it is at the root. "
                "If it is not, give Harness its prefix=."
            )
        self._warn_about_identity()

    @property
    def url(self) -> str:
        label, base, given, found = self._settings.label, self._settings.base_url, self._given, self._found
        # A proxy may strip or add leading segments. Any other difference would misdirect callers.
        if given is not None and found is not None and not (given.endswith(found) or found.endswith(given)):
            raise ConfigError(
                f'{label}: the prefix is given as "{given}", but the agent is mounted at "{found}". '
                "Make them agree, or leave prefix= out."
            )
        prefix, path = found if given is None else given, unquote(urlsplit(base).path)
        if path and prefix not in (None, path):
            behind_proxy = f' If a proxy changes the path, pass prefix="{path}".' if given is None else ""
            raise ConfigError(
                f'{label}: the agent\'s prefix is "{prefix or "/"}", but [server] base_url is "{base}". '
                f"Make them agree, or leave the path out of base_url.{behind_proxy}"
            )
        return base if path else base + quote(prefix or "")

    def _warn_about_identity(self) -> None:
        base = urlsplit(self._settings.base_url)
        if not self._has_resolver and not is_loopback(base.hostname or ""):
            log.warning(
                "served at %s without a participant resolver: whoever reaches it can name any participant in "
                "%s. Pass participant=, or put a gateway in front that sets the header.",
                base.netloc,
                self._settings.server.participant_header,
            )
        for peer in self._settings.agents:
            is_sibling = peer.url is None or urlsplit(peer.url).netloc == base.netloc
            if self._has_resolver and is_sibling and (warning := missing_token(self._settings, peer)):
                log.warning("%s", warning)


def _prefix_of(card_route: str, routes: Sequence[BaseRoute]) -> str | None:
    for route in routes:
        # A Mount that has a name would hide its routes from url_path_for.
        if isinstance(route, Mount) and not route.param_convertors.keys() - {"path"}:
            if (inner := _prefix_of(card_route, route.routes)) is not None:
                return route.path + inner
        else:
            with suppress(NoMatchFound):
                return route.url_path_for(card_route).rpartition("/.well-known/")[0]
    return None
