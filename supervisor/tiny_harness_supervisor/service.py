"""The process, as a tree. It starts from the top and stops from the bottom.

watchdog
Temporal            the embedded server, if any, and the client that all agents share
agents              one component for each file, in argument order
HTTP                Hypercorn with the combined app
"""

import gc
import socket
from functools import partial
from importlib import import_module

import anyio.to_thread

from tiny_harness.config import Settings
from tiny_harness.durable.connection import connect
from tiny_harness.process import run_process
from tiny_harness.telemetry.metrics import watch_event_loop
from tiny_harness.web.server import address_of, serve_http
from tiny_harness_supervisor import systemd
from tiny_harness_supervisor.failures import log_failure
from tiny_harness_supervisor.plan import Plan
from tiny_harness_supervisor.signals import Signals, exit_at_once, exit_soon
from tiny_harness_supervisor.tree import Component, ComponentFailed, Tree, open_tree


async def run(plan: Plan, files: list[Settings], sock: socket.socket | None) -> int:
    """Run the agents until a signal or a failure, and return the exit code. A worker has no socket."""
    signals = Signals()

    async def service() -> int:
        try:
            async with open_tree(give_up=exit_at_once) as tree:
                tree.add("watchdog", lambda component: component.hold(systemd.feed_watchdog))
                with signals.until_stop:
                    await _serve(tree, signals, plan, files, sock)
        except ComponentFailed as failure:
            return log_failure(failure)
        return 0

    code = await run_process(files[0], signals, service, plan.log_format)
    exit_soon(code)
    return code


async def _serve(
    tree: Tree, signals: Signals, plan: Plan, files: list[Settings], sock: socket.socket | None
) -> None:
    temporal = tree.add("Temporal", partial(_hold_temporal, files[0]), stop_timeout=30)
    # Most of the libraries load here, while the Temporal server boots.
    await anyio.to_thread.run_sync(import_module, "tiny_harness.harness")
    if any(settings.mcp for settings in files):  # First, so that the servers boot while a model's SDK loads.
        await anyio.to_thread.run_sync(import_module, "tiny_harness.agent.tools.servers")
    from tiny_harness_supervisor import announce
    from tiny_harness_supervisor.agents import Agents
    from tiny_harness_supervisor.app import combined_app
    from tiny_harness_supervisor.reload import Reloader

    bind = address_of(sock) if sock else files[0].server.bind
    placed, agents = plan.place(files, bind), Agents(tree, plan)
    reloader = Reloader(plan, files, bind, agents)
    tree.add(
        "metrics", lambda component: component.hold(partial(watch_event_loop, lambda: list(agents.by_id)))
    )
    try:
        await agents.start(placed, after=temporal)
        if sock:
            app = combined_app(agents, at_root=plan.at_root, ui=plan.ui)
            agents.http = tree.add("HTTP", lambda component: serve_http(app, sock, task_status=component))
            await agents.http.ready()
        gc.freeze()  # What exists now lasts as long as the process, so no collection need visit it again.
        gc.set_threshold(20_000)  # A request makes thousands of objects, and most die without a collection.
        gc.enable()
        announce.started(plan, placed, sock)
        while True:
            systemd.ready(announce.status(agents, sock))
            await signals.reload_requested()
            systemd.reloading()
            await reloader.reload()
    finally:
        systemd.stopping()
        agents.begin_stop()


async def _hold_temporal(settings: Settings, component: Component) -> None:
    """Agents share this connection. Holding it here makes it the first to open and the last to close."""
    async with connect(settings) as connection:
        await component.hold(connection.watch)
