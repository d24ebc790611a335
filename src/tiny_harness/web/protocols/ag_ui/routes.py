"""A run's input: a new message, or the answer to an interrupt. Its tools, context and state are not read."""

from http import HTTPStatus
from typing import cast

from a2a import types as a2a
from ag_ui import core
from pydantic import JsonValue
from starlette.requests import Request
from starlette.responses import Response

from tiny_harness.chat_service import Sent
from tiny_harness.task.transcript import JsonObject
from tiny_harness.web.limits import Refusal
from tiny_harness.web.protocols.ag_ui.events import Run, encoded
from tiny_harness.web.protocols.common import (
    DECLINED,
    Asked,
    Content,
    Exchange,
    after_history,
    checked_id,
    digest,
)
from tiny_harness.web.protocols.files import from_base64, from_url


async def ag_ui(request: Request) -> Response:
    exchange = Exchange(request)
    with exchange.refusals():
        run = await exchange.body(core.RunAgentInput)
        if not checked_id("threadId", run.thread_id):
            raise Refusal(400, "threadId is empty. Give each conversation an id.")
        sent = await _take(exchange, run)
    return exchange.stream(Run(exchange, run, sent).events(), _run_error)


async def _take(exchange: Exchange, run: core.RunAgentInput) -> Sent:
    content: Content = []
    for message in run.messages:  # The earlier ones are read too, to let go of their files.
        if isinstance(message, core.UserMessage):
            content = _content(exchange, message)
    return await (_resume(exchange, run.resume) if run.resume else _send(exchange, run, content))


async def _resume(exchange: Exchange, entries: list[core.ResumeEntry]) -> Sent:
    entry, *others = entries
    if others:
        raise Refusal(400, "A run has one interrupt at most. Resume only the last one.")
    asked, form = Asked.parse(entry.interrupt_id), _form(entry)
    task = await exchange.task_of(asked)
    return await exchange.respond(digest("ag-ui", asked, form), form, task, asked.request_id)


def _form(entry: core.ResumeEntry) -> JsonObject:
    payload: JsonValue = entry.payload
    if entry.status == "cancelled":
        return DECLINED
    if isinstance(payload, dict):
        return payload
    return {"text": ("yes" if payload else "no") if isinstance(payload, bool) else payload}


async def _send(exchange: Exchange, run: core.RunAgentInput, content: Content) -> Sent:
    dialogue = [each for each in run.messages if isinstance(each, core.UserMessage | core.AssistantMessage)]
    # A client that reconnects sends what it has of the answer too, and gets that message's task again.
    while dialogue and isinstance(dialogue[-1], core.AssistantMessage):
        dialogue.pop()
    if not (dialogue and isinstance(message := dialogue.pop(), core.UserMessage)):
        raise Refusal(400, "The run has no message from the user, and resumes nothing.")
    message_id = digest("ag-ui", run.thread_id, message.id)
    # A request is also a message, whose id ends with the interrupt's. So a reply may come in words.
    asked = Asked.parse(dialogue[-1].id.partition(" ")[2] if dialogue else "")
    task = await exchange.chat.task(asked.task_id)
    if task:
        return await exchange.respond(message_id, content, task, asked.request_id)
    if (latest := await exchange.chat.latest(run.thread_id)) is None:
        content = after_history(((each.role, _text(each)) for each in dialogue), content)
    return await exchange.send(message_id, content, run.thread_id, latest)


def _content(exchange: Exchange, message: core.UserMessage) -> Content:
    if isinstance(message.content, str):
        return [a2a.Part(text=message.content)]
    return [_part(exchange, part) for part in message.content]


def _part(exchange: Exchange, part: core.ContentPart) -> a2a.Part:
    if isinstance(part, core.TextPart):
        return a2a.Part(text=part.text)
    source, metadata = part.source, cast(JsonValue, part.metadata)
    name = metadata.get("filename") if isinstance(metadata, dict) else None
    if isinstance(source, core.DataSource):
        return from_base64(exchange.caller, source.value, str(name or ""), source.mime_type)
    if isinstance(source, core.UrlSource):
        return from_url(exchange.caller, source.value, source.mime_type or "")
    raise Refusal(400, "A file that a model provider holds cannot be read. Send its data or its URL.")


def _text(message: core.UserMessage | core.AssistantMessage) -> str:
    if isinstance(message.content, list):
        return "\n".join(part.text for part in message.content if isinstance(part, core.TextPart))
    return message.content or ""


def _run_error(refusal: Refusal) -> str:
    return encoded(core.RunErrorEvent(message=refusal.message, code=HTTPStatus(refusal.status).name))
