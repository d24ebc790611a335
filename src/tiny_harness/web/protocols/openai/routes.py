"""The routes, and a task's turn as a completion or as its chunks."""

import json
import time
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from uuid import uuid4

from pydantic import JsonValue
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from tiny_harness.chat_service import Pause, Sent
from tiny_harness.config import Settings
from tiny_harness.task.events import Status
from tiny_harness.task.speech import MessageEnd, Words
from tiny_harness.task.states import State
from tiny_harness.task.transcript import JsonObject, Usage
from tiny_harness.web.limits import Refusal
from tiny_harness.web.protocols.common import WITHDRAWN, Exchange
from tiny_harness.web.protocols.files import links
from tiny_harness.web.protocols.openai.chores import chore_answer
from tiny_harness.web.protocols.openai.history import CONVERSATION_HEADER, History, reference
from tiny_harness.web.protocols.openai.request import BadField, ChatRequest, read_new

_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


async def models(request: Request) -> Response:
    exchange = Exchange(request)
    return JSONResponse({"object": "list", "data": [_model(exchange, each) for each in exchange.roster]})


async def model(request: Request) -> Response:
    exchange = Exchange(request)
    for settings in exchange.roster:
        if settings.agent.id == request.path_params["id"]:
            return JSONResponse(_model(exchange, settings))
    raise _unknown_model(exchange, request.path_params["id"])


async def chat_completions(request: Request) -> Response:
    exchange = Exchange(request)
    with exchange.refusals():
        body = await exchange.body(ChatRequest)
        if body.model != exchange.settings.agent.id:
            raise _unknown_model(exchange, body.model)
        if (answer := chore_answer(body)) is not None:
            return await _Completion(exchange, body).response(_only(answer), {})
        body.refuse_unsupported(is_typed=bool(exchange.settings.agent.output))
        history, sent = await _send(exchange, body)
        headers = {CONVERSATION_HEADER: sent.task.context_id, "X-Task-Id": sent.task.id}
        pieces = _turn(
            exchange, history, sent, streams=bool(body.stream) and not exchange.settings.agent.output
        )
        return await _Completion(exchange, body).response(pieces, headers)


def error(refusal: Refusal) -> Response:
    return JSONResponse(_error(refusal), refusal.status, refusal.headers)


def addressees(body: JsonValue, ids: Sequence[str]) -> list[str]:
    return [each for each in ids if isinstance(body, dict) and body.get("model") == each]


async def _send(exchange: Exchange, body: ChatRequest) -> tuple[History, Sent]:
    caller, (earlier, new) = exchange.caller, body.split()
    lines = [(await message.read(caller))[0] for message in earlier]
    new_lines, contents = await read_new(caller, new)
    history = History(exchange, lines, new_lines)
    sent = await history.send(contents)
    caller.share.release_files()
    return history, sent


async def _turn(
    exchange: Exchange, history: History, sent: Sent, *, streams: bool
) -> AsyncGenerator[str | Usage]:
    """The pieces of the assistant's one message. What the agent says along the way becomes its paragraphs."""
    said: list[str] = []
    gap = ""

    def add(text: str, *, ends_paragraph: bool = False) -> str:
        nonlocal gap
        said.append(gap + text)
        gap = "\n\n" if ends_paragraph else ""
        return said[-1]

    if sent.notice and not exchange.settings.agent.output:  # A typed answer is its JSON and nothing else.
        yield add(sent.notice, ends_paragraph=True)
    async with aclosing(exchange.chat.follow(sent.task)) as parts:
        async for part in parts:
            match part:
                case Words() if streams:
                    yield add(part.text)
                case MessageEnd() if streams:
                    gap = "\n\n"
                    if part.is_withdrawn:
                        yield add(WITHDRAWN, ends_paragraph=True)
                case Pause(status=status):
                    has_failed = status.state.has_failed
                    if not (has_failed or (streams and status.state is State.COMPLETED)):
                        yield add(status.text + reference(part), ends_paragraph=True)
                    if not (has_failed or status.is_data) and (files := links(exchange.caller, part)):
                        yield add(files)
                    await history.note(part, "".join(said))
                    if has_failed:
                        raise _TaskFailed(status)
                    yield part.usage or Usage()
                case _:
                    pass


async def _only(text: str) -> AsyncGenerator[str | Usage]:
    yield text


class _Completion:
    def __init__(self, exchange: Exchange, body: ChatRequest) -> None:
        self._exchange, self._body = exchange, body
        self._head = {"id": f"chatcmpl-{uuid4().hex}", "created": int(time.time()), "model": body.model}

    async def response(self, pieces: AsyncGenerator[str | Usage], headers: dict[str, str]) -> Response:
        # A conversation's id that came from the caller goes back only if a header can hold it.
        headers = {name: value for name, value in headers.items() if value.isascii()}
        if self._body.stream:
            return self._exchange.stream(
                self._chunks(pieces), lambda cause: json.dumps(_error(cause)), headers
            )
        async with aclosing(pieces):
            whole = [piece async for piece in pieces]
        text = "".join(piece for piece in whole if isinstance(piece, str))
        usage = next((piece for piece in whole if isinstance(piece, Usage)), Usage())
        message = {"role": "assistant", "content": text, "refusal": None}
        choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": "stop"}
        completion = {"object": "chat.completion", "choices": [choice], "usage": _usage(usage)}
        return JSONResponse({**self._head, **completion}, headers=headers)

    async def _chunks(self, pieces: AsyncGenerator[str | Usage]) -> AsyncGenerator[str]:
        def chunk(**fields: JsonValue) -> str:
            return json.dumps({**self._head, "object": "chat.completion.chunk", **fields})

        def delta(finish_reason: str | None = None, **fields: JsonValue) -> str:
            return chunk(choices=[{"index": 0, "delta": fields, "finish_reason": finish_reason}])

        usage = Usage()
        yield delta(role="assistant", content="")
        async with aclosing(pieces):
            async for piece in pieces:
                if isinstance(piece, Usage):
                    usage = piece
                else:
                    yield delta(content=piece)
        yield delta("stop")
        if self._body.stream_options and self._body.stream_options.include_usage:
            yield chunk(choices=[], usage=_usage(usage))
        yield "[DONE]"


class _TaskFailed(Refusal):
    def __init__(self, status: Status) -> None:
        self.code = "content_policy_violation" if status.is_refusal else "task_failed"
        # The task has had its own retries. OpenAI's SDKs read this header.
        super().__init__(400 if status.is_refusal else 500, status.text, headers={"X-Should-Retry": "false"})


def _error(refusal: Refusal) -> JsonObject:
    kind = "server_error" if refusal.status >= 500 else "invalid_request_error"
    param, code = (refusal.param, refusal.code) if isinstance(refusal, BadField) else (None, None)
    return {
        "error": {
            "message": refusal.message,
            "type": _ERROR_TYPES.get(refusal.status, kind),
            "param": param,
            "code": refusal.code if isinstance(refusal, _TaskFailed) else code,
        }
    }


def _unknown_model(exchange: Exchange, name: str) -> Refusal:
    ids = ", ".join(settings.agent.id for settings in exchange.roster) or "none"
    message = f'There is no model "{name:.100}". A model is an agent\'s id, and you can call: {ids}.'
    return BadField("model", "model_not_found", message, 404)


def _model(exchange: Exchange, settings: Settings) -> JsonObject:
    return {
        "id": settings.agent.id,
        "object": "model",
        "created": int(exchange.caller.agent.started_at),
        "owned_by": "tiny-harness",
        "name": settings.name,
        # Open WebUI reads this. Otherwise it sends tools of its own with every message.
        "info": {"meta": {"description": settings.description, "capabilities": {"builtin_tools": False}}},
    }


def _usage(usage: Usage) -> JsonObject:
    return {
        "prompt_tokens": usage.input_tokens,
        "completion_tokens": usage.output_tokens,
        "total_tokens": usage.total,
        "prompt_tokens_details": {"cached_tokens": usage.cached_input_tokens},
    }
