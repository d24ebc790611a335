"""What stands beside the processes of a deployment on several machines."""

import itertools
import socket
import subprocess
from contextlib import ExitStack, suppress

import anyio
from anyio.abc import SocketAttribute
from anyio.from_thread import start_blocking_portal

from tests.support.process import until
from tiny_harness.config.service import EmbeddedSettings
from tiny_harness.durable.binary import temporal_binary

HOST = "127.0.0.1"


def free_address():
    with socket.create_server((HOST, 0)) as spare:
        return f"{HOST}:{spare.getsockname()[1]}"


class TemporalServer:
    """A process of its own, which comes back at the same address."""

    def __init__(self, database):
        self.database, self.address = database, free_address()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *error):
        self.kill()

    def start(self):
        port = int(self.address.rpartition(":")[2])
        flags = [f"--ip={HOST}", f"--port={port}", f"--db-filename={self.database}"]
        self._process = subprocess.Popen(
            [anyio.run(temporal_binary, EmbeddedSettings()), "server", "start-dev", "--headless", *flags],
            env={"TEMPORAL_VERSION_CHECK_DISABLED": "1", "HOME": str(self.database.parent)},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )

        def listens():
            assert self._process.poll() is None, "Temporal did not start"
            with socket.socket() as probe:
                return probe.connect_ex((HOST, port)) == 0

        until(listens, "Temporal to listen")

    def kill(self):
        self._process.kill()
        self._process.wait()


class Balancer:
    """Hands each connection to the next service that takes it."""

    def __init__(self, services):
        self._services, self._turns = services, itertools.count()

    def __enter__(self):
        self._stack = ExitStack()
        portal = self._stack.enter_context(start_blocking_portal())
        serving, self.url = portal.start_task(self._serve)
        self._stack.callback(serving.cancel)
        return self

    def __exit__(self, *error):
        self._stack.close()

    async def _serve(self, task_status):
        async with await anyio.create_tcp_listener(local_host=HOST) as listener:
            task_status.started(f"http://{HOST}:{listener.extra(SocketAttribute.local_port)}")
            await listener.serve(self._pass_on)

    async def _pass_on(self, client):
        first = next(self._turns) % len(self._services)
        async with client:
            for service in self._services[first:] + self._services[:first]:
                try:
                    server = await anyio.connect_tcp(HOST, int(service.bind.rpartition(":")[2]))
                except OSError:
                    continue
                async with server, anyio.create_task_group() as group:
                    group.start_soon(_copy, client, server, group.cancel_scope)
                    group.start_soon(_copy, server, client, group.cancel_scope)
                return


async def _copy(source, target, both_ways):
    with suppress(anyio.BrokenResourceError):
        async for chunk in source:
            await target.send(chunk)
    both_ways.cancel()
