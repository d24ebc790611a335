"""The protocols at the root of a service with many agents. A request goes on to the agent that it names."""

from collections.abc import Sequence
from contextlib import suppress

from pydantic import JsonValue
from pydantic_core import from_json
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tiny_harness.config import Settings
from tiny_harness.web.limits import Caller, Refusal, checked_weight
from tiny_harness.web.protocols import ROSTER, Protocol, protocols_of
from tiny_harness.web.shares import share_of
from tiny_harness.web.transfer import Body
from tiny_harness.web.uploads import SMALL_REQUEST, Uploads


def shared_app(path: str, agents: Sequence[tuple[Settings, ASGIApp]]) -> ASGIApp | None:
    """What serves that path for all the agents that speak its protocol, if any do."""
    speakers = [
        (protocol, settings, app)
        for settings, app in agents
        for protocol in protocols_of(settings)
        if protocol.addressees and any(route.path_regex.match(path) for route in protocol.routes)
    ]
    if not speakers:
        return None
    protocol, roster = speakers[0][0], [settings for _, settings, _ in speakers]
    apps = {settings.agent.id: app for _, settings, app in speakers}

    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        try:
            body, ids = await _addressed(protocol, roster, Request(scope, receive))
        except Refusal as refusal:
            await protocol.error(refusal)(scope, receive, send)
        except ClientDisconnect:
            pass
        else:
            # Any agent can answer what names none of them, such as a request for the list.
            *others, last = ids or [*apps][:1]
            for agent_id in others:
                await apps[agent_id]({**scope, ROSTER: roster}, _replay(body, receive), _discard)
            await apps[last]({**scope, ROSTER: roster}, _replay(body, receive), send)

    return serve


async def _addressed(
    protocol: Protocol, roster: Sequence[Settings], request: Request
) -> tuple[Body, Sequence[str]]:
    body = Body(request, max(settings.max_upload_bytes for settings in roster))
    fields: JsonValue = None
    # Only the agent can tell who is calling, so until then the body counts against the address.
    with share_of(Caller("address", request.client.host if request.client else ""), limited=True) as share:
        await share.wait_for_room(body.declared_size)
        content = await body.read(on_growth=share.hold)
        with suppress(Refusal):  # The agent refuses it too, with its own CORS headers.
            if len(content) > SMALL_REQUEST:
                async with share.turn():
                    uploads = Uploads(max(settings.server.max_request_bytes for settings in roster))
                    content = await uploads.lift(content)
                share.to_convert = len(content)
            await share.give_way()
            checked_weight(request, content)
            fields = from_json(content)
    ids = [settings.agent.id for settings in roster]
    return body, protocol.addressees(fields, ids) if protocol.addressees else ()


def _replay(body: Body, receive: Receive) -> Receive:
    first = [body.replay]
    return lambda: first.pop()() if first else receive()


async def _discard(message: Message) -> None:
    pass
