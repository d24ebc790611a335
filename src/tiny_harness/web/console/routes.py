"""What the console reads: who the caller is, their conversations, and the turns of one as they change."""

import json
from collections.abc import AsyncGenerator
from contextlib import suppress
from typing import Annotated

import anyio
import anyio.to_thread
from pydantic import Field
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from tiny_harness import pace, wire
from tiny_harness.config.values import ParticipantId
from tiny_harness.store.chats import Chat
from tiny_harness.store.database import StoreUnavailable
from tiny_harness.store.rows import UnknownTask
from tiny_harness.task.people import is_among
from tiny_harness.task.privacy import sees_details
from tiny_harness.task.snapshot import Snapshot
from tiny_harness.task.task import ANONYMOUS
from tiny_harness.task.transcript import JsonObject
from tiny_harness.web.inputs import Input, from_body, from_query
from tiny_harness.web.state import CONTEXT, RequestContext

MAX_LISTED = 2000
_FOLLOW_SECONDS = 1.5
"""A browser has six connections to a host for all its tabs. None is held long, so a Cancel gets through."""
_MAX_TITLE = 200
_PRIVATE = {"Cache-Control": "no-store"}

_Limit = Annotated[int, Field(ge=1, le=MAX_LISTED)]


class _Listing(Input):
    search: Annotated[str, Field(max_length=_MAX_TITLE)] = ""
    limit: _Limit = 50


class _Following(Input):
    context_id: ParticipantId
    known: dict[ParticipantId, int] = Field(default={}, max_length=2 * MAX_LISTED)
    """The version of each turn that the page has."""
    limit: _Limit = 200


def reading_routes(*, has_resolver: bool) -> list[Route]:
    async def me(request: Request) -> Response:
        return JSONResponse(await _me(request.scope[CONTEXT], has_resolver), headers=_PRIVATE)

    return [
        Route("/console/me", me),
        Route("/console/conversations", _conversations),
        Route("/console/turns", _turns, methods=["POST"]),
    ]


async def _me(caller: RequestContext, has_resolver: bool) -> JsonObject:
    settings, who = caller.agent.settings, caller.participant
    server = settings.server
    async with caller.share.reads:
        inbox = await caller.agent.tasks.approvals(who, None)
    # A header of another name is a gateway's to set.
    names_itself = not has_resolver and server.participant_header.lower() == wire.PARTICIPANT_HEADER.lower()
    by_name: JsonObject = {
        "roles_header": server.roles_header,
        "people": [{"id": each.id, "roles": [*each.roles]} for each in server.demo_people],
    }
    return {
        "id": who and who.id,
        "roles": [*who.roles] if who else [],
        "by_name": by_name if names_itself else None,
        "is_admitted": bool(who or server.allow_anonymous),
        "may_call": is_among(who, server.callers),
        "sees_details": sees_details(server, who),
        "is_operator": bool(who) and is_among(who, server.operators),
        "is_approver": bool(who) and any(is_among(who, rule.by or ()) for rule in settings.tools.approval),
        "approvals": len(inbox.approvals),
        "agent": {
            "id": settings.agent.id,
            "name": settings.name,
            "description": settings.description,
            "examples": [example for skill in settings.card.skills for example in skill.examples],
            "accepts": [*settings.agent.accepts],
            "max_request_bytes": settings.max_upload_bytes,
        },
    }


async def _conversations(request: Request) -> Response:
    caller: RequestContext = request.scope[CONTEXT]
    query, chats = from_query(_Listing, request), list[Chat]()
    if who := caller.participant:
        async with caller.share.reads:
            chats = await caller.agent.store.chats.listing(who.id, query.limit + 1, query.search)
    page = {"conversations": [*map(_listed, chats[: query.limit])], "has_more": len(chats) > query.limit}
    return JSONResponse(page, headers=_PRIVATE)


def _listed(chat: Chat) -> JsonObject:
    status = chat.current.status
    return {
        "id": chat.context_id,
        "title": chat.title[:_MAX_TITLE],
        "turns": chat.turns,
        "state": status.state,
        "at": status.at,
        "waiting": status.waiting and {"reason": status.waiting.reason},
    }


async def _turns(request: Request) -> Response:
    """JSON lines: the ids of the turns whenever they change, and each turn that is not as the page has it."""
    caller: RequestContext = request.scope[CONTEXT]
    lines = _changes(caller, await from_body(_Following, request))
    first = await anext(lines)  # A failure is still an HTTP status here.

    async def body() -> AsyncGenerator[bytes]:
        yield first
        with suppress(StoreUnavailable):
            async for line in lines:
                yield line

    return StreamingResponse(
        body(), media_type="application/x-ndjson", headers={**_PRIVATE, "X-Accel-Buffering": "no"}
    )


async def _changes(caller: RequestContext, wanted: _Following) -> AsyncGenerator[bytes]:
    who, tasks, known = caller.participant, caller.agent.tasks, dict(wanted.known)
    reporter, until, order = who.id if who else ANONYMOUS, anyio.current_time() + _FOLLOW_SECONDS, None
    while (began := anyio.current_time()) < until or order is None:
        found = await caller.agent.store.chats.heads(reporter, wanted.context_id, wanted.limit + 1, known)
        heads = found[: wanted.limit]
        if (ids := [head.task_id for head in reversed(heads)]) != order:
            order = ids
            yield _line({"order": [*ids], "has_earlier": len(found) > wanted.limit})
        for task_id in [head.task_id for head in heads if known.get(head.task_id) != head.version]:
            try:
                async with caller.share.reads:
                    snapshot = await tasks.snapshot(who, await tasks.get(who, task_id), history=None)
                    line = await anyio.to_thread.run_sync(_turn_line, snapshot)
            except UnknownTask:
                continue
            known[task_id] = snapshot.task.version
            yield line
        if not any(head.is_busy for head in heads):
            return
        # The more a round costs, the longer the rest after it, so that watching never crowds out the work.
        rest = 2 * pace.batch_seconds() + 4 * (anyio.current_time() - began)
        await anyio.sleep(min(rest, _FOLLOW_SECONDS))


def _turn_line(snapshot: Snapshot) -> bytes:
    from tiny_harness.web.console.turns import turn_view  # Only an open console loads the Markdown parser.

    return _line({"turn": turn_view(snapshot)})


def _line(value: JsonObject) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode() + b"\n"
