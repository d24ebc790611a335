import functools
import gc
import os
import signal
import ssl
from contextlib import ExitStack
from uuid import uuid4

import anyio
import pytest
from anyio.from_thread import start_blocking_portal

from tests.support.clock import Clock
from tiny_harness import Settings
from tiny_harness.durable.connection import connect
from tiny_harness.testing import running_agent


def pytest_configure():
    # A shell ignores Ctrl-C in its background jobs, and the commands under test would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # No test uses TLS, yet every new HTTP client would spend 30 ms on reading a file of certificates.
    # A folder of them is read only when one is needed.
    os.environ.pop("SSL_CERT_FILE", None)
    os.environ.setdefault("SSL_CERT_DIR", ssl.get_default_verify_paths().openssl_capath)


def pytest_collection_modifyitems(items):
    # Files that run the real command take the longest. With them first, the workers finish together.
    items.sort(key=lambda item: "Process" not in vars(item.module))


def pytest_collection_finish():
    # The libraries are loaded by now, and each full collection would visit all their objects again.
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="session")
def temporal_address(tmp_path_factory):
    """One real Temporal server for all the tests of this process."""
    settings = Settings(
        state_dir=tmp_path_factory.mktemp("temporal"), temporal={"embedded": {"persist": False}}
    )
    with ExitStack() as stack:
        portal = stack.enter_context(start_blocking_portal())
        yield stack.enter_context(portal.wrap_async_context_manager(connect(settings))).address


@pytest.fixture
def clock(monkeypatch):
    return Clock(monkeypatch)


@pytest.fixture
def base_settings(temporal_address, tmp_path):
    # A schedule outlives its test, so it is made to fire rarely.
    return {
        "state_dir": tmp_path / "state",
        "temporal": {"address": temporal_address},
        "heartbeat": {"interval": "30d"},
    }


@pytest.fixture
async def start(base_settings):
    """Starts agents that stop with the test, or at `await agent.stop()`. Starting an id again resumes it."""
    queue, stops = uuid4().hex, []

    async def serve(context, task_status):
        leave, left = anyio.Event(), anyio.Event()

        async def stop():
            leave.set()
            await left.wait()

        try:
            async with context as agent:
                agent.stop = stop
                stops.append(stop)
                task_status.started(agent)
                await leave.wait()
        finally:
            left.set()

    async def start(
        model=None, tools=(), plugins=(), commands=(), id="desk", functions=(), sections=(), **more
    ):
        """`tools` is a list of functions, or the [tools] section, with the list in `functions`.

        `sections` is for a [model] section, whose name is taken.
        """
        sections = dict(sections, **more)
        if isinstance(tools, dict):
            sections["tools"], tools = tools, functions
        own = {
            "agent": {"id": id},
            "temporal": {"task_queue": f"{id}-{queue}"},
            "retries": {"default": {"initial_interval": 0.05}},
            "server": {"stop_timeout": 1},
        }
        settings = Settings(**base_settings).replace(own).replace(sections)
        context = running_agent(model, settings, tools=tools, plugins=plugins, commands=commands)
        return await group.start(functools.partial(serve, context))

    async with anyio.create_task_group() as group:
        yield start
        for stop in stops:
            group.start_soon(stop)
