"""Host apps for mounted agents: in this process, and as a real Uvicorn or Hypercorn process."""

import os
import signal
import subprocess
import sys
from contextlib import asynccontextmanager, contextmanager, suppress
from uuid import uuid4

import anyio
import httpx
import psutil
from fastapi import FastAPI
from starlette.applications import Starlette
from starlette.routing import Mount

from tests.support.process import PATIENCE, message, until
from tiny_harness import Settings, harnesses_lifespan
from tiny_harness.fastapi import harness_router
from tiny_harness.peers.client import tls_context
from tiny_harness.web.server import address_of, listen, serve_http

CARD = "/.well-known/agent-card.json"


def on_starlette(*harnesses, **keywords):
    routes = [Mount(f"/agents/{h.settings.agent.id}", h.asgi_app(**keywords)) for h in harnesses]
    return Starlette(routes=routes, lifespan=harnesses_lifespan(*harnesses))


def as_route_list(*harnesses, **keywords):
    routes = [Mount(f"/agents/{h.settings.agent.id}", routes=h.routes(**keywords)) for h in harnesses]
    return Starlette(routes=routes, lifespan=harnesses_lifespan(*harnesses))


def on_fastapi(*harnesses, dependencies=(), **keywords):
    app = FastAPI()
    for harness in harnesses:
        router = harness_router(harness, **keywords)
        app.include_router(router, prefix=f"/agents/{harness.settings.agent.id}", dependencies=dependencies)
    return app


class Host:
    """A loopback port, settings for agents that will be served there, and a client."""

    def __init__(self, sock, http, base_settings):
        self._sock, self._base, self._queue = sock, base_settings, uuid4().hex
        self.url = http.base_url = f"http://{address_of(sock)}"
        self.http = http
        self.answered = []

    def settings(self, agent_id="desk", **sections):
        own = {
            "agent": {"id": agent_id},
            "temporal": {"task_queue": f"{agent_id}-{self._queue}"},
            "server": {"base_url": self.url, "stop_timeout": 0.1},
        }
        return Settings(**self._base).replace(own).replace(sections)

    @asynccontextmanager
    async def serving(self, app):
        """Serves the app with its lifespan. `answered` records the path and status of each response."""

        async def recorded(scope, receive, send):
            async def record(event):
                if event["type"] == "http.response.start":
                    self.answered.append((scope["path"], event["status"]))
                await send(event)

            await app(scope, receive, record)

        async with anyio.create_task_group() as group:
            await group.start(serve_http, recorded, self._sock)
            yield
            group.cancel_scope.cancel()

    async def post(self, method, params, *, at="/agents/desk", headers=None):
        headers = {"X-Participant-Id": "alice"} if headers is None else headers
        body = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        return await self.http.post(f"{at}/", json=body, headers=headers)

    async def call(self, method, params, **keywords):
        body = (await self.post(method, params, **keywords)).raise_for_status().json()
        assert "result" in body, body
        return body["result"]

    async def send(self, text, *, wait=True, task_id="", **keywords):
        params = {**message(text, taskId=task_id), "configuration": {"returnImmediately": not wait}}
        return (await self.call("SendMessage", params, **keywords))["task"]

    async def card_urls(self, at="/agents/desk"):
        card = (await self.http.get(at + CARD)).raise_for_status().json()
        return {interface["url"] for interface in card["supportedInterfaces"]}


@asynccontextmanager
async def open_host(base_settings):
    with listen("127.0.0.1:0") as sock:
        async with httpx.AsyncClient(
            headers={"A2A-Version": "1.0"}, timeout=PATIENCE, verify=tls_context(), trust_env=False
        ) as http:
            yield Host(sock, http, base_settings)


class ServerProcess:
    def __init__(self, popen, url, log):
        self.popen, self.url, self._log = popen, url, log

    @property
    def output(self):
        return self._log.read_text()

    def stop(self):
        """Sends SIGTERM, and waits for the exit."""
        self.popen.send_signal(signal.SIGTERM)
        self.popen.wait(PATIENCE)


@contextmanager
def server_process(server, file, folder, **env):
    """Runs the `app` of `file` with the server's own command. It finds its address in $BASE_URL."""
    with listen("127.0.0.1:0") as sock, (folder / "server.log").open("w") as log:
        url, descriptor = f"http://{address_of(sock)}", sock.fileno()
        arguments = {
            "hypercorn": [f"{file.stem}:app", "--bind", f"fd://{descriptor}"],
            "uvicorn": [f"{file.stem}:app", "--fd", str(descriptor)],
        }[server]
        path = os.pathsep.join(filter(None, [str(file.parent), os.environ.get("PYTHONPATH")]))
        popen = subprocess.Popen(
            [sys.executable, "-m", server, *arguments],
            cwd=folder,
            env={**os.environ, "PYTHONPATH": path, "BASE_URL": url, **env},
            pass_fds=[descriptor],
            stdout=log,
            stderr=log,
        )
    process = ServerProcess(popen, url, folder / "server.log")
    try:
        until(
            lambda: "running on" in process.output.lower() or popen.poll() is not None, lambda: process.output
        )
        yield process
    finally:
        if popen.poll() is None:
            for each in [*psutil.Process(popen.pid).children(recursive=True), popen]:
                with suppress(psutil.NoSuchProcess):
                    each.kill()
        popen.wait()
        print(process.output)  # pytest shows it if the test failed
