"""MCP's messages. It keeps no session, so any process can take any of them, also after a restart.

The SDK's server is not used, as it holds sessions and open elicitations in one process's memory. Here a
session's id says whether its client can elicit, and an elicitation's id names the request that it is about.
"""

import json
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import Literal
from uuid import uuid4

import anyio
import mcp_types as types
from mcp.shared.inbound import ERROR_CODE_HTTP_STATUS, InboundLadderRejection, classify_inbound_request
from mcp_types.methods import serialize_server_result
from mcp_types.version import HANDSHAKE_PROTOCOL_VERSIONS, LATEST_HANDSHAKE_VERSION, LATEST_MODERN_VERSION
from pydantic import BaseModel, JsonValue, StrictInt, StrictStr
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from tiny_harness.agent.builtins import peer_tool_name
from tiny_harness.chat_service import Pause
from tiny_harness.task.events import Status
from tiny_harness.task.transcript import JsonObject
from tiny_harness.web.limits import Refusal
from tiny_harness.web.protocols.common import Asked, Exchange, digest
from tiny_harness.web.protocols.mcp import tool
from tiny_harness.web.protocols.mcp.elicitation import elicitation, take_answer

_SESSION_HEADER = "Mcp-Session-Id"
_ELICITS = "elicits-"
_FORM_SECONDS = 1800
"""How long a call waits for the person. Their answer still counts if it comes later."""


class _Message(BaseModel):
    """A request, a notification, or the response to an elicitation."""

    jsonrpc: Literal["2.0"]
    id: StrictInt | StrictStr | None = None
    method: str | None = None
    params: JsonObject | None = None
    result: JsonObject | None = None


async def mcp(request: Request) -> Response:
    exchange = Exchange(request)
    with exchange.refusals():
        return await _Handler(exchange, await exchange.body(_Message)).response()


def error(refusal: Refusal) -> Response:
    code = types.INTERNAL_ERROR if refusal.status >= 500 else types.INVALID_REQUEST
    return JSONResponse(_error(None, code, refusal.message), refusal.status, refusal.headers)


def addressees(body: JsonValue, ids: Sequence[str]) -> Sequence[str]:
    match body:
        case {"method": "tools/call", "params": {"name": name}}:
            return [each for each in ids if peer_tool_name(each) == name][:1]
        case {"method": "notifications/cancelled"}:
            return ids  # It does not say which tool was called.
        case {"id": str(token)} if "method" not in body:
            return [each for each in ids if Asked.parse(token).agent == each]
        case _:
            return []


class _Handler:
    def __init__(self, exchange: Exchange, message: _Message) -> None:
        self._exchange, self._message, self._params = exchange, message, message.params or {}
        self._session = exchange.request.headers.get(_SESSION_HEADER, "")
        self._version = exchange.request.headers.get("MCP-Protocol-Version", LATEST_HANDSHAKE_VERSION)
        self._has_handshake = self._version in HANDSHAKE_PROTOCOL_VERSIONS
        self._elicits = self._session.startswith(_ELICITS)

    async def response(self) -> Response:
        message, exchange = self._message, self._exchange
        if message.method is None:
            answer = types.ElicitResult.model_validate(message.result or {"action": "cancel"})
            await take_answer(exchange, Asked.parse(str(message.id)), answer)
        elif message.id is not None:
            return await self._answer(message.method)
        elif message.method == "notifications/cancelled":
            task = await exchange.chat.task_with(self._message_id(self._params.get("requestId")))
            # A call whose task has begun a long wait has had its result, and there is nothing left to cancel.
            if task and not (task.status.waiting and task.status.waiting.is_long):
                await exchange.chat.cancel(task)
        return Response(status_code=202)

    async def _answer(self, method: str) -> Response:
        if not self._has_handshake:
            found = classify_inbound_request(
                self._message.model_dump(), headers=self._exchange.request.headers
            )
            if isinstance(found, InboundLadderRejection):
                return self._failure(found.code, found.message, found.data)
            self._elicits = _can_elicit(types.ClientCapabilities.model_validate(found.client_capabilities))
        capabilities = types.ServerCapabilities(tools=types.ToolsCapability())
        match method, self._has_handshake:
            case "initialize", True:
                return self._initialize(capabilities)
            case "ping", True:
                result = types.EmptyResult()
            case "server/discover", False:
                # Since the handshake went, a cancel looks just like a lost connection, which must not end a
                # task. So a client that can choose is led to the versions in which it can cancel.
                versions = [*HANDSHAKE_PROTOCOL_VERSIONS]
                result = types.DiscoverResult(supported_versions=versions, capabilities=capabilities)
            case "tools/list", _:
                result = types.ListToolsResult(tools=[*map(tool.describe, self._exchange.roster)])
            case "tools/call", _:
                return await self._call(types.CallToolRequestParams.model_validate(self._params))
            case _:
                return self._failure(types.METHOD_NOT_FOUND, f"There is no method {method:.100}.")
        return JSONResponse(self._result(result))

    def _initialize(self, capabilities: types.ServerCapabilities) -> Response:
        params = types.InitializeRequestParams.model_validate(self._params)
        wanted, settings = params.protocol_version, self._exchange.settings
        self._version = wanted if wanted in HANDSHAKE_PROTOCOL_VERSIONS else LATEST_HANDSHAKE_VERSION
        server = types.Implementation(name="tiny-harness", version=settings.card.version)
        result = types.InitializeResult(
            protocol_version=self._version, capabilities=capabilities, server_info=server
        )
        session = (_ELICITS if _can_elicit(params.capabilities) else "") + uuid4().hex
        return JSONResponse(self._result(result), headers={_SESSION_HEADER: session})

    async def _call(self, params: types.CallToolRequestParams) -> Response:
        exchange, message_id = self._exchange, self._message_id(self._message.id)
        if params.name != peer_tool_name(exchange.settings.agent.id):
            return self._failure(
                types.INVALID_PARAMS, f"There is no tool {params.name:.100}. List them again."
            )
        if self._session and await exchange.chat.task_with(message_id):
            return self._failure(types.INVALID_REQUEST, "This session has used that id for another request.")
        call = tool.Call(exchange, elicits=self._elicits)
        try:
            with exchange.refusals():
                await call.begin(message_id, params)
        except Refusal as refusal:
            if refusal.status == 401:  # It is for the client to log in, and not for its model to read.
                raise
            return JSONResponse(self._result(call.failure(refusal)), headers=refusal.headers)
        return exchange.stream(
            self._events(call, (params.meta or {}).get("progress_token")),
            lambda refusal: json.dumps(self._result(call.failure(refusal))),
        )

    async def _events(
        self, call: tool.Call, progress_token: types.ProgressToken | None
    ) -> AsyncGenerator[str]:
        chat, count = self._exchange.chat, 0
        while True:
            async with aclosing(chat.follow(call.task)) as parts:
                async for part in parts:
                    if isinstance(part, Status) and progress_token is not None:
                        count += 1
                        news = {"progress": count, "message": part.text or part.state.capitalize()}
                        yield _request("notifications/progress", {"progressToken": progress_token, **news})
                    if not isinstance(part, Pause):
                        continue
                    if (request := call.to_elicit(part)) is None:
                        yield json.dumps(self._result(await call.result(part)))
                        return
                    token, form = (
                        Asked(part.task.agent, part.task.id, request.request_id).token,
                        elicitation(request),
                    )
                    if not self._has_handshake:  # The client calls again, with the answer.
                        asking: types.InputRequests = {token: types.ElicitRequest(params=form)}
                        result = types.InputRequiredResult(input_requests=asking, request_state=token)
                        yield json.dumps(self._result(result))
                        return
                    yield _request("elicitation/create", _dump(form), id=token)
                    with anyio.move_on_after(_FORM_SECONDS):
                        call.task = await chat.after(part)

    def _message_id(self, request_id: JsonValue) -> str:
        return digest("mcp", self._session or uuid4(), request_id)

    def _result(self, result: types.Result) -> JsonObject:
        version = self._version if self._has_handshake else LATEST_MODERN_VERSION
        shaped = serialize_server_result(self._message.method or "", version, _dump(result))
        return {"jsonrpc": "2.0", "id": self._message.id, "result": shaped}

    def _failure(self, code: int, message: str, data: JsonValue = None) -> Response:
        status = 200 if self._has_handshake else ERROR_CODE_HTTP_STATUS[code]
        return JSONResponse(_error(self._message.id, code, message, data), status)


def _can_elicit(capabilities: types.ClientCapabilities) -> bool:
    """A client that names no mode has forms."""
    modes = capabilities.elicitation
    return modes is not None and (modes.form is not None or modes.url is None)


def _dump(model: BaseModel) -> JsonObject:
    return model.model_dump(mode="json", by_alias=True, exclude_none=True)


def _request(method: str, params: JsonObject, **fields: str) -> str:
    return json.dumps({"jsonrpc": "2.0", **fields, "method": method, "params": params})


def _error(request_id: JsonValue, code: int, message: str, data: JsonValue = None) -> JsonObject:
    more: JsonObject = {} if data is None else {"data": data}
    return {"jsonrpc": "2.0", "id": request_id, "error": {"code": code, "message": message, **more}}
