"""A provider's model, open against a loopback server, with no agent around it."""

from contextlib import asynccontextmanager

import pytest
from pydantic import TypeAdapter

from tests.support.providers import APIS, chunk, fake_provider
from tiny_harness.agent.models import open_model
from tiny_harness.agent.models.protocol import ModelError, ModelRequest, ToolSpec
from tiny_harness.config.settings import Settings
from tiny_harness.task.transcript import Reply, ToolResult, UserMessage

LOOKUP = ToolSpec("lookup", "Finds an order.", {"type": "object", "properties": {"id": {"type": "integer"}}})
HELLO = UserMessage("Hello")
CONVERSATION = (HELLO, Reply("Hello."), UserMessage("Where is my order?"))
STORED = TypeAdapter(Reply)

each_api = pytest.mark.parametrize("api", APIS)


@asynccontextmanager
async def talking(api, *turns, **settings):
    with fake_provider(*turns) as server:
        async with open_model(Settings(**server.section(api, **settings))) as model:

            async def ask(
                *messages, instructions="Be brief.", tools=(LOOKUP,), emit=lambda _: None, **choices
            ):
                reply = await model(ModelRequest(instructions, messages or [HELLO], tools, emit, **choices))
                return STORED.validate_json(STORED.dump_json(reply))

            yield server, ask


async def reply_to(api, turn, **settings):
    """The reply that one turn gives, whose text must be just what was streamed."""
    streamed = []
    async with talking(api, turn, **settings) as (_, ask):
        reply = await ask(emit=streamed.append)
    assert "".join(streamed) == reply.text
    return reply


async def error_from(api, turn, **settings):
    async with talking(api, turn, **settings) as (_, ask):
        with pytest.raises(ModelError) as caught:
            await ask()
    return caught.value


def with_results(reply):
    return [reply, *(ToolResult(call.id, call.name, "found") for call in reply.calls)]


def fragment(name=None, arguments=None, **fields):
    return chunk({"tool_calls": [{**fields, "function": {"name": name, "arguments": arguments}}]})


def piece(api, text):
    """The event that carries a piece of the answer."""
    return {
        "responses": {"type": "response.output_text.delta", "delta": text},
        "chat_completions": chunk({"content": text}),
        "messages": {"type": "content_block_delta", "delta": {"type": "text_delta", "text": text}},
    }[api]


def end(api, reason=None):
    """The events that close a reply: in the usual way, or for this reason."""
    stop = {"type": "message_delta", "delta": {"stop_reason": reason or "end_turn"}}
    return {
        "responses": [{"type": "response.completed", "response": {"status": reason or "completed"}}],
        "chat_completions": [chunk({}, reason or "stop"), "[DONE]"],
        "messages": [stop, {"type": "message_stop"}],
    }[api]
