"""An agent as a FastAPI router: its routes behind the host's dependencies, its lifespan, and its OpenAPI."""

import functools
import re
from collections.abc import AsyncGenerator
from contextlib import asynccontextmanager
from weakref import WeakKeyDictionary

try:
    from fastapi import APIRouter, FastAPI
except ModuleNotFoundError as error:
    raise ImportError(
        "tiny_harness.fastapi needs FastAPI. Install this package with its extra: tiny_harness[fastapi]."
    ) from error

from a2a.server.routes import add_a2a_routes_to_fastapi, create_jsonrpc_routes, create_rest_routes
from pydantic import JsonValue
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tiny_harness.config import Settings
from tiny_harness.harness import Harness, operator_routes
from tiny_harness.task.transcript import JsonObject
from tiny_harness.web.handler import Handler
from tiny_harness.web.identity import Resolver
from tiny_harness.web.routes import DEFAULT_OPTIONS, RouteOptions

__all__ = ["harness_router", "operator_router"]

_UNDOCUMENTED = ("/ui", "/console/", "/v1/")  # The console's, and A2A 0.3.

_running = WeakKeyDictionary[FastAPI, list[Harness]]()


def harness_router(
    settings: Settings | Harness,
    participant: Resolver | None = None,
    options: RouteOptions = DEFAULT_OPTIONS,
    *,
    prefix: str | None = None,
) -> APIRouter:
    """A router that starts and stops the agent with the app, and learns its prefix from `include_router`.

    Pass a Harness in place of the settings to give it a model, tools or a client. `prefix` is the public one,
    for when a proxy changes the path; it does not move the routes.
    """
    if isinstance(settings, Harness) and prefix is not None:
        raise TypeError("Give prefix= to the Harness, not to harness_router.")
    harness = settings if isinstance(settings, Harness) else Harness(settings, prefix=prefix)

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncGenerator[None]:
        harness.locate(app)
        async with harness:
            _running.setdefault(app, []).append(harness)
            try:
                yield
            finally:
                for sibling in _running.pop(app, ()):  # They drain together, though their lifespans nest.
                    sibling.begin_stop()

    router = APIRouter(lifespan=lifespan, tags=[harness.settings.agent.id])
    for route in harness.routes(participant, options):
        # The console's page load and a preflight have no token, and a plain route has no dependencies.
        if route.path.startswith("/ui") and not harness.settings.server.ui_dir:
            router.routes.append(Route(route.path, route.endpoint, include_in_schema=False))
            continue
        for method in sorted(route.methods or ()):
            if method == "OPTIONS":
                router.routes.append(Route(route.path, route.app, methods=[method], include_in_schema=False))
            else:
                _add(router, harness.settings.agent.id, route, method)
    return router


def operator_router(*harnesses: Harness, participant: Resolver | None = None) -> APIRouter:
    """`operator_routes` behind the host's dependencies, which FastAPI does not apply to plain routes."""
    router = APIRouter(tags=["operator"])
    for route in operator_routes(*harnesses, participant=participant):
        for method in sorted(route.methods or ()):
            _add(router, "all", route, method)
    return router


def _add(router: APIRouter, agent_id: str, route: Route, method: str) -> None:
    async def endpoint(request: Request) -> Response:
        return _Handover(route.app, request)

    router.add_api_route(
        route.path,
        endpoint,
        methods=[method],
        name=route.name,
        operation_id=re.sub(r"\W+", "_", f"{agent_id} {method.lower()} {route.path}").rstrip("_"),
        include_in_schema=method != "HEAD" and not route.path.startswith(_UNDOCUMENTED),
        openapi_extra=_describe(route, method),
    )


class _Handover(Response):
    """Passes a request that the host's dependencies have let through to the agent's own ASGI route."""

    def __init__(self, app: ASGIApp, request: Request) -> None:
        super().__init__()
        self._app, self._request = app, request

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        chunks = self._request.stream()  # It repeats the body if a dependency has read it.

        async def body_first() -> Message:
            if (chunk := await anext(chunks, None)) is None:
                return await receive()
            return {"type": "http.request", "body": chunk, "more_body": bool(chunk)}

        await self._app(scope, body_first, send)
        if self.background:
            await self.background()


def _describe(route: Route, method: str) -> JsonObject:
    known = _a2a_operations().get((route.path, method), {})
    headers = known.get("parameters")
    in_path: list[JsonValue] = [
        {"in": "path", "name": name, "required": True, "schema": {"type": "string"}}
        for name in route.param_convertors
    ]
    return {
        "summary": "Agent card" if route.path.endswith(".json") else route.name.strip("_").capitalize(),
        **known,
        "parameters": [*in_path, *(headers if isinstance(headers, list) else ())],
    }


@functools.cache
def _a2a_operations() -> dict[tuple[str, str], JsonObject]:
    """The SDK's description of each operation. It can only write to an app, so it gets a spare one."""
    spare, handler = FastAPI(), Handler()
    add_a2a_routes_to_fastapi(
        spare, jsonrpc_routes=create_jsonrpc_routes(handler, "/"), rest_routes=create_rest_routes(handler)
    )
    document = spare.openapi()

    # A router cannot add components, and the host may have a Message or a Task of its own.
    def inlined(node: JsonValue) -> JsonValue:
        match node:
            case {"$ref": str(reference)}:
                return inlined(document["components"]["schemas"][reference.rpartition("/")[2]])
            case dict():
                return {key: inlined(value) for key, value in node.items()}
            case list():
                return [inlined(value) for value in node]
            case _:
                return node

    wanted = ("summary", "description", "parameters", "requestBody")
    return {
        (path, method.upper()): {key: inlined(operation[key]) for key in wanted if key in operation}
        for path, operations in document["paths"].items()
        for method, operation in operations.items()
    }
