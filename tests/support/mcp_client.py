"""The official MCP client, as somebody's, with a person who fills in its forms."""

from contextlib import asynccontextmanager

import httpx2
from mcp import Client
from mcp.client.streamable_http import streamable_http_client
from mcp.types import ElicitResult

YES = ElicitResult(action="accept", content={"approved": True})


class Person:
    """Gives these answers in turn. An answer may be an async function that returns it."""

    def __init__(self, *answers):
        self.forms, self._answers = [], iter(answers)

    async def __call__(self, context, form):
        self.forms.append(form)
        answer = next(self._answers)
        return await answer() if callable(answer) else answer


@asynccontextmanager
async def connected(url, who=None, person=None, mode="auto"):
    async with httpx2.AsyncClient(headers={"X-Participant-Id": who or ""}, timeout=90) as http:
        transport = streamable_http_client(f"{url}/mcp", http_client=http)
        async with Client(transport, elicitation_callback=person, mode=mode) as client:
            yield client


async def ask(client, request, after=None, agent="shop-desk", **options):
    """`after` is an earlier result. This returns the structured form, with `is_error` added."""
    arguments = {"request": request, **({"conversation": after["conversation"]} if after else {})}
    result = await client.call_tool(f"ask_{agent}", arguments, **options)
    assert result.content[0].text == result.structured_content["text"]
    return {**result.structured_content, "is_error": result.is_error, "content": result.content}
