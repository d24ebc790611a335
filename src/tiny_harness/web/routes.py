"""An agent's routes. Each carries its own gate, so a list of them behaves the same wherever it is put."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from a2a.utils.constants import AGENT_CARD_WELL_KNOWN_PATH
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from tiny_harness.config import Settings
from tiny_harness.web.about import card, monitor
from tiny_harness.web.approvals import approval_routes
from tiny_harness.web.bindings import a2a_routes
from tiny_harness.web.callbacks import callback, push
from tiny_harness.web.console import console_routes
from tiny_harness.web.console.routes import reading_routes
from tiny_harness.web.downloads import download
from tiny_harness.web.gate import Destination, Gate
from tiny_harness.web.identity import Resolver
from tiny_harness.web.protocols import protocols_of
from tiny_harness.web.state import SPAN, AgentState, Span


@dataclass(frozen=True)
class RouteOptions:
    """Switches for what a host app may prefer to do itself. Without `limits`, nothing bounds size or rate."""

    limits: bool = True
    cors: bool = True
    monitor: bool = True
    push: bool = True
    ui: bool = True


DEFAULT_OPTIONS = RouteOptions()


@dataclass(frozen=True)
class _Gated:
    """An endpoint behind a gate, as an ASGI app. Starlette would take a function for a request handler."""

    gates: Sequence[Gate]
    """One for each agent that the route serves. A request passes the first whose agent is running."""
    to: Destination
    span: Span | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["method"] == "OPTIONS":  # Preflights are answered before this.
            await Response(status_code=405)(scope, receive, send)
            return
        gate = next((gate for gate in self.gates if gate.is_open), self.gates[0])
        await gate.serve(self.to, {**scope, SPAN: self.span} if self.span else scope, receive, send)


def agent_routes(
    settings: Settings,
    agent: Callable[[], AgentState | None],
    resolver: Resolver | None,
    options: RouteOptions,
    card_name: str,
) -> list[Route]:
    gate = Gate(settings, agent, resolver, limits=options.limits)
    origins = settings.server.cors_origins if options.cors else ()
    routes: list[Route] = []
    for route in _plain_routes(settings, options, card_name):
        to = Destination(route.endpoint, is_callback=route.endpoint is callback)
        routes.append(_served_by(route, _Gated([gate], to), origins))
    for protocol in protocols_of(settings):
        for route in protocol.routes:
            routes.append(
                _served_by(route, _Gated([gate], Destination(route.endpoint, protocol.error)), origins)
            )
    if options.ui:
        # A second gate counts a second rate, so that an open page never uses up what a message needs.
        console_gate = Gate(settings, agent, resolver, limits=options.limits)
        for route in reading_routes(has_resolver=resolver is not None):
            routes.append(_served_by(route, _Gated([console_gate], Destination(route.endpoint)), origins))
    if options.ui and settings.server.ui and not settings.server.ui_dir:
        routes += console_routes()  # They hold no data, and the page must load before it can ask for a login.
    return routes


def spanning_routes(
    agents: Sequence[tuple[Settings, Callable[[], AgentState | None]]], resolver: Resolver | None
) -> list[Route]:
    """The operator's routes, for several agents at once."""
    gates = [Gate(each, running, resolver, limits=True) for each, running in agents if each.server.operators]
    span = Span(agents, has_resolver=resolver is not None)
    return [
        _served_by(route, _Gated(gates, Destination(route.endpoint), span), origins=())
        for route in (_operator_routes() if gates else ())
    ]


def _plain_routes(settings: Settings, options: RouteOptions, card_name: str) -> list[Route]:
    """Those that share the agent's gate, and pass its refusals on as they are."""
    routes = [
        Route(AGENT_CARD_WELL_KNOWN_PATH, card, name=card_name),
        *a2a_routes(),
        *approval_routes(),
        Route("/tasks/{id}/files/{file}", download),
        Route("/callbacks/{call}/{token}", callback, methods=["POST"]),
    ]
    if settings.server.operators:
        routes += _operator_routes()
    if options.monitor:
        routes.append(Route("/_monitor", monitor))
    if options.push:
        routes.append(Route("/a2a/push/{task_id}", push, methods=["POST"]))
    if options.ui and settings.server.ui_dir:
        routes += console_routes(settings.server.ui_dir)
    return routes


def _served_by(route: Route, app: ASGIApp, origins: Sequence[str]) -> Route:
    """`route` with `app` in place of its endpoint, and open to pages of those origins."""
    methods = [*(route.methods or ())]
    if origins:
        methods.append("OPTIONS")
        app = CORSMiddleware(
            app,
            origins,
            ["GET", "POST", "DELETE"],
            allow_headers=["*"],
            expose_headers=["Retry-After", "ETag", "Mcp-Session-Id", "X-Conversation-Id"],
        )
    return Route(route.path, app, methods=methods, name=route.name)


def _operator_routes() -> list[Route]:
    from tiny_harness.web.operator.routes import routes

    return routes()
