"""A loopback server that takes webhooks."""

from contextlib import asynccontextmanager
from types import SimpleNamespace

from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route

from tiny_harness.concurrency import owning
from tiny_harness.web.server import address_of, listen, serve_http


@asynccontextmanager
async def receiving(*statuses):
    """Records each POST in `posts`, and answers with those statuses and then 200."""
    sock, left = listen("127.0.0.1:0"), list(statuses)
    receiver = SimpleNamespace(url=f"http://{address_of(sock)}/hook", posts=[])

    async def take(request):
        receiver.posts.append(SimpleNamespace(headers=request.headers, body=await request.body()))
        return Response(status_code=left.pop(0) if left else 200)

    async with owning() as group:
        await group.start(serve_http, Starlette(routes=[Route("/hook", take, methods=["POST"])]), sock)
        yield receiver
