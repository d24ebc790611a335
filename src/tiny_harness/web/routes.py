"""An agent's routes. Each carries its own gate, so a list of them behaves the same wherever it is put."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from email.utils import formatdate

from a2a.server.routes import create_agent_card_routes
from a2a.utils.constants import AGENT_CARD_WELL_KNOWN_PATH
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from tiny_harness import wire
from tiny_harness.config import Settings
from tiny_harness.store.rows import UnknownTask
from tiny_harness.web.approvals import approval_routes
from tiny_harness.web.bindings import protocol_routes
from tiny_harness.web.callbacks import callback
from tiny_harness.web.console import console_routes
from tiny_harness.web.downloads import download
from tiny_harness.web.gate import Endpoint, ErrorForm, Gate
from tiny_harness.web.identity import Resolver
from tiny_harness.web.limits import Refusal
from tiny_harness.web.protocols import protocols_of
from tiny_harness.web.state import CONTEXT, SPAN, AgentState, Span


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
    """An ASGI app. Starlette would take a plain function for a request handler."""

    gate: Gate
    endpoint: Endpoint
    error: ErrorForm
    is_callback: bool

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["method"] == "OPTIONS":  # Preflights are answered before this.
            await Response(status_code=405)(scope, receive, send)
        else:
            await self.gate.serve(
                self.endpoint, self.error, scope, receive, send, is_callback=self.is_callback
            )


def agent_routes(
    settings: Settings,
    agent: Callable[[], AgentState | None],
    resolver: Resolver | None,
    options: RouteOptions,
    card_name: str,
) -> list[Route]:
    routes = [
        Route(AGENT_CARD_WELL_KNOWN_PATH, _card, name=card_name),
        *protocol_routes(),
        *approval_routes(),
        Route("/tasks/{id}/files/{file}", download),
        Route("/callbacks/{call}/{token}", callback, methods=["POST"]),
    ]
    if settings.server.operators:
        routes += _operator_routes()
    if options.monitor:
        routes.append(Route("/_monitor", _monitor))
    if options.push:
        routes.append(Route("/a2a/push/{task_id}", _push, methods=["POST"]))
    if options.ui and (settings.server.ui or settings.server.ui_dir):
        routes += console_routes(settings.server.ui_dir)
    gate = Gate(settings, agent, resolver, limits=options.limits)
    origins = settings.server.cors_origins if options.cors else ()

    def guarded(route: Route, error: ErrorForm = _plain_error) -> Route:
        app: ASGIApp = _Gated(gate, route.endpoint, error, is_callback=route.endpoint is callback)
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

    others = [guarded(route, each.error) for each in protocols_of(settings) for route in each.routes]
    return [*map(guarded, routes), *others]


@dataclass(frozen=True)
class _Spanning:
    """An ASGI app. The request passes the gate of any one agent that runs, for its limits."""

    gates: Sequence[tuple[Gate, Callable[[], AgentState | None]]]
    span: Span
    endpoint: Endpoint

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        gate = next((gate for gate, running in self.gates if running()), self.gates[0][0])
        scope = {**scope, SPAN: self.span}
        await gate.serve(self.endpoint, _plain_error, scope, receive, send, is_callback=False)


def spanning_routes(
    agents: Sequence[tuple[Settings, Callable[[], AgentState | None]]], resolver: Resolver | None
) -> list[Route]:
    """The operator's routes, for several agents at once."""
    gates = [
        (Gate(s, running, resolver, limits=True), running) for s, running in agents if s.server.operators
    ]
    span = Span(agents, has_resolver=resolver is not None)
    return [
        Route(route.path, _Spanning(gates, span, route.endpoint), methods=route.methods, name=route.name)
        for route in (_operator_routes() if gates else ())
    ]


def _operator_routes() -> list[Route]:
    from tiny_harness.web.operator.routes import routes

    return routes()


def _plain_error(refusal: Refusal) -> Response:
    return refusal.response


def _agent(request: Request) -> AgentState:
    return request.scope[CONTEXT].agent


async def _card(request: Request) -> Response:
    agent = _agent(request)
    (route,) = create_agent_card_routes(agent.card, cache_control="max-age=300")
    response = await route.endpoint(request)
    response.headers["Last-Modified"] = formatdate(agent.started_at, usegmt=True)
    return response


async def _monitor(request: Request) -> Response:
    agent = _agent(request)
    beat = await agent.store.upkeep.last_beat()
    return JSONResponse(
        {
            "agent": agent.settings.agent.id,
            "tasks": await agent.store.queries.counts(),
            "last_heartbeat": beat and datetime.fromtimestamp(beat, UTC).isoformat(),
        }
    )


async def _push(request: Request) -> Response:
    """A push only wakes the delegation, which then asks the peer itself. So the body is never read."""
    token = request.headers.get(wire.PUSH_TOKEN_HEADER, "")
    try:
        await _agent(request).tasks.take_push(request.path_params["task_id"], token)
    except UnknownTask:
        raise Refusal(401, "The push token is not valid.") from None
    return Response(status_code=204)
