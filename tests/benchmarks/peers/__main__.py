"""Serves one peer, in the peers' own environment: NAME SOCKET MODEL_URL STORAGE.

The endpoint takes the request that our agents take, and does no more than run the agent and return its text.
"""

import asyncio
import importlib
import sys

from hypercorn.asyncio import serve
from hypercorn.config import Config
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route


async def main(name, socket, model_url, storage):
    async def send(request):
        message = (await request.json())["params"]["message"]
        text = await run(message["messageId"], message["parts"][0]["text"])
        status = {"state": "TASK_STATE_COMPLETED", "message": {"parts": [{"text": text}]}}
        return JSONResponse({"result": {"task": {"status": status}}})

    config = Config()
    config.bind = [f"fd://{socket}"]
    config.keep_alive_timeout, config.keep_alive_max_requests = 3600, 2**31
    peer = importlib.import_module(f"tests.benchmarks.peers.on_{name}")
    async with peer.running(model_url, storage) as run:
        await serve(Starlette(routes=[Route("/", send, methods=["POST"])]), config)


asyncio.run(main(*sys.argv[1:]))
