"""What it costs an agent to share a process."""

import asyncio
import base64
import json
import os
import time

from tests.benchmarks import table
from tests.benchmarks.client import Connection
from tests.benchmarks.rig import Rig
from tests.benchmarks.sampling import medians, megabytes
from tests.support.process import Process, message, state_of

SAMPLES = 60


async def mounted(folder, model_url):
    rig = Rig(folder, model_url, agents=3)
    with (
        Process("serve", "--config", folder / "agent-1.toml", state_dir=folder / "root") as root,
        Process("supervise", folder / "agent-1.toml", state_dir=rig.state) as service,
    ):
        async with Connection(root.url) as at_root, Connection(f"{service.url}/agents/agent-1") as under:
            took = await medians(SAMPLES, {"root": at_root.plain, "under": under.plain})
    table.ratio("Mounted / served at the root", took["under"], took["root"], "ms", at_most=1.1)


async def flood(folder, model_url):
    """One agent has all its slots, and more, taken by calls that never answer."""
    with Rig(folder, model_url).service() as service:
        async with (
            Connection(f"{service.url}/agents/agent-1") as calm,
            Connection(f"{service.url}/agents/agent-2") as busy,
        ):
            before = await medians(SAMPLES, {"plain": calm.plain})
            for _ in range(400):
                await busy.submit("stall")
            during = await medians(SAMPLES, {"plain": calm.plain})
    table.ratio("Beside 400 stalled calls / alone", during["plain"], before["plain"], "ms", at_most=1.5)


async def large(folder, model_url):
    """One caller sends the largest messages that are allowed, and lists them. Another reads a task."""
    rows = [{f"c{column}": row * column for column in range(20)} for row in range(2000)]

    async def send_and_list(url, part):
        async with Connection(url, "mallory") as heavy:
            for _ in range(5):
                params = message("plain")
                params["message"]["parts"].append(part)
                params["configuration"] = {"returnImmediately": True}
                await heavy.call("SendMessage", params)
                await heavy.call("ListTasks", {"pageSize": 100})

    with Rig(folder, model_url).service() as service:
        async with Connection(f"{service.url}/agents/agent-1") as calm:
            task_id, waits = await calm.park(), []
            parts = [{"data": rows}, {"text": "x" * 900_000}] * 2
            load = asyncio.gather(*(send_and_list(f"{service.url}/agents/agent-2", part) for part in parts))
            while not load.done():
                began = time.perf_counter()
                await calm.call("GetTask", {"id": task_id})
                waits.append(time.perf_counter() - began)
                await asyncio.sleep(0.01)
            await load
    table.figure("Longest wait beside the largest messages", max(waits), "s", at_most=0.5)


async def uploads(folder, model_url):
    """Ten users send a file of 20 MB at once. Another user of that agent goes on asking for plain replies."""
    raw = base64.b64encode(os.urandom(20_000_000))
    params = message("plain")
    params["message"]["parts"].append({"raw": "RAW", "filename": "scans.zip"})
    body = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "SendMessage", "params": params}).encode()
    body = body.replace(b"RAW", raw)

    async def upload(url, user):
        async with Connection(url, user) as connection:
            task = (await connection.answer(await connection.post(body)))["task"]
            assert state_of(task) == "COMPLETED", task

    with Rig(folder, model_url, agents=1, extras=('agent.accepts = ["*/*"]\n',)).service() as service:
        async with Connection(url := f"{service.url}/agents/agent-0") as calm:
            await medians(10, {"plain": calm.plain})
            before, waits = megabytes(service.pid), []
            load = asyncio.gather(*(upload(url, f"user-{number}") for number in range(10)))
            while not load.done():
                began = time.perf_counter()
                await calm.plain()
                waits.append(time.perf_counter() - began)
                await asyncio.sleep(0.05)
            await load
            await asyncio.sleep(3)
            kept = megabytes(service.pid) - before
    table.figure("Slowest reply beside ten uploads of 20 MB", max(waits), "s", at_most=0.5)
    table.figure("Memory that they leave behind", kept, "MB", at_most=40)
