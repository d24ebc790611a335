"""The SDK's JSON-RPC and HTTP+JSON routes, mended where they misreport a caller's mistake."""

import json
import math
import re
from collections.abc import Mapping
from decimal import Decimal

from a2a import types as a2a
from a2a.compat.v0_3 import a2a_v0_3_pb2 as old_proto
from a2a.compat.v0_3 import conversions
from a2a.compat.v0_3 import types as old
from a2a.compat.v0_3.proto_utils import FromProto
from a2a.server.request_handlers.response_helpers import build_error_response
from a2a.server.routes import create_jsonrpc_routes, create_rest_routes
from a2a.utils.error_handlers import build_rest_error_payload
from a2a.utils.errors import A2A_REASON_TO_ERROR, InvalidParamsError
from a2a.utils.proto_utils import parse_lenient
from google.protobuf import json_format
from pydantic import JsonValue
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import Message

from tiny_harness.task.numbers import LARGEST_EXACT
from tiny_harness.web.handler import ContextBuilder, Handler
from tiny_harness.web.state import CONTEXT, RequestContext
from tiny_harness.web.uploads import mend_files

# Under Uvicorn the SDK's streams would cut themselves off at a shutdown. This lets us end them cleanly first.
_STREAM_GRACE_SECONDS = 2
_LONG_NUMBER = re.compile(rb"[0-9][0-9.]{15}")


def a2a_routes() -> list[Route]:
    handler, builder, grace = Handler(), ContextBuilder(), _STREAM_GRACE_SECONDS
    routes = [
        *create_jsonrpc_routes(handler, "/", builder, enable_v0_3_compat=True, shutdown_grace_period=grace),
        *create_rest_routes(handler, builder, enable_v0_3_compat=True, shutdown_grace_period=grace),
    ]
    # The SDK adds a Mount for tenants, which would answer under any path.
    return [_mended(route) for route in routes if isinstance(route, Route)]


def _mended(route: Route) -> Route:
    async def endpoint(request: Request) -> Response:
        caller: RequestContext = request.scope[CONTEXT]
        await caller.share.give_way()
        if _LONG_NUMBER.search(await request.body()):
            request = await _with_exact_numbers(request)
        body: JsonValue = await request.json() if await request.body() else None
        fields = body if isinstance(body, dict) else {}
        try:
            if caller.agent.settings.agent.accepts and await mend_files(body):
                request = _with_body(request, body)
            _rehearse(route.path, fields, request.query_params)
        except (ValueError, OverflowError, json_format.Error) as cause:
            error = InvalidParamsError(f"Invalid parameters: {cause!s:.500}")
            if route.path == "/":
                call_id = fields.get("id")
                call_id = call_id if isinstance(call_id, str | int) else None
                return JSONResponse(build_error_response(call_id, error))
            response = JSONResponse(build_rest_error_payload(error), 400)
        else:
            await caller.share.give_way()
            response: Response = await route.endpoint(request)
        return _named(response) if route.path.startswith("/v1/") and response.status_code >= 400 else response

    return Route(route.path, endpoint, methods=route.methods, name=route.name)


async def _with_exact_numbers(request: Request) -> Request:
    """The same request, with a string for each whole number that the SDK would round."""

    def whole(text: str) -> int | str:
        return text if LARGEST_EXACT < abs(float(text)) < math.inf or _is_rounded(text) else int(text)

    def decimal(text: str) -> float | str:
        return text if _is_rounded(text) else float(text)

    body: JsonValue = json.loads(await request.body(), parse_int=whole, parse_float=decimal)
    if isinstance(body, dict) and "id" in body:  # JSON-RPC's own, which goes back as it came.
        body["id"] = (await request.json())["id"]
    return _with_body(request, body)


def _with_body(request: Request, body: JsonValue) -> Request:
    content = json.dumps(body).encode()

    async def replay() -> Message:
        return {"type": "http.request", "body": content}

    return Request(request.scope, replay)


def _is_rounded(text: str) -> bool:
    """One that is past the range of a double is not rounded: it is refused later."""
    return LARGEST_EXACT <= abs(number := float(text)) < math.inf and Decimal(text) != Decimal(repr(number))


def _rehearse(path: str, body: dict[str, JsonValue], query: Mapping[str, str]) -> None:
    """The SDK takes an unknown state for no filter, and an unconvertible 0.3 request for its own crash."""
    match path, body, query:
        case ("/tasks", _, {"status": state}) | (
            "/",
            {"method": "ListTasks", "params": {"status": state}},
            _,
        ):
            if state and isinstance(state, str) and not state.isdecimal():
                a2a.TaskState.Value(state)
        case "/", {"method": "message/send" | "message/stream", "params": params}, _:
            _convert_send(old.MessageSendParams.model_validate(params))
        case "/v1/message:send" | "/v1/message:stream", _, _:
            _convert_send(FromProto.message_send_params(parse_lenient(body, old_proto.SendMessageRequest())))
        case "/", {"method": "tasks/get", "params": params}, _:
            a2a.GetTaskRequest(history_length=old.TaskQueryParams.model_validate(params).history_length)
        case "/v1/tasks/{id}", _, {"historyLength": length}:
            a2a.GetTaskRequest(history_length=int(length or 0))
        case _:
            pass


def _convert_send(params: old.MessageSendParams) -> None:
    conversions.to_core_send_message_request(old.SendMessageRequest(id=0, params=params))


def _named(response: Response) -> Response:
    """Add the fields by which the SDK's 0.3 client tells one HTTP+JSON error from another."""
    match json.loads(bytes(response.body)):
        case {"error": {"message": str(message), "details": [{"reason": str(reason)}, *_]}} as payload:
            name = A2A_REASON_TO_ERROR.get(reason, InvalidParamsError).__name__
            return JSONResponse({**payload, "type": name, "message": message}, response.status_code)
        case _:
            return response
