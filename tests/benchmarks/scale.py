"""A large store, many sleeping tasks, and a long run with many streams and parked tasks."""

import asyncio
import time
from contextlib import AsyncExitStack
from functools import partial
from uuid import uuid4

from tests.benchmarks import table
from tests.benchmarks.client import Connection
from tests.benchmarks.rig import DELEGATES, MCP_TOOL, Rig
from tests.benchmarks.sampling import cpu_seconds, family, medians, megabytes, repeat
from tiny_harness import Reply
from tiny_harness.store import rows
from tiny_harness.store.database import open_database
from tiny_harness.task import progress
from tiny_harness.task.budget import Budget
from tiny_harness.task.messages import receive
from tiny_harness.task.requests import Incoming
from tiny_harness.task.task import Conversation, Task

SLEEPS = 'tools.builtin = ["sleep"]\n'
OPERATOR_QUERIES = [
    "",
    "user=alice&state=failed",
    "user=bob",
    "outcome=failed&since=1d",
    "outcome=unknown",
    "waiting=approval",
    "older_than=1d",
]


async def fill(settings, count):
    """Stores finished tasks, all of one participant, and returns the first one's id."""

    def write(connection):
        for number, task_id in enumerate(ids):
            task = Task(
                id=task_id,
                agent=settings.agent.id,
                reporter="alice",
                context_id=task_id,
                conversation=Conversation(key=task_id),
                budget=Budget(25, 5),
            )
            receive(
                task,
                Incoming("plain", {"messageId": task_id, "role": "ROLE_USER", "parts": [{"text": "plain"}]}),
            )
            progress.begin_step(task)
            progress.take_reply(task, Reply("It has shipped.", stop="done" if number % 10 else "cut_off"))
            rows.save(connection, rows.Stored(task), task_id)

    ids = [str(uuid4()) for _ in range(count)]
    async with open_database(settings) as database:
        await database.write("fill", write)
    return ids[0]


async def store(folder, model_url):
    rig = Rig(folder, model_url, extras=['server.operators = ["alice"]\n'] * 3)
    few, many = await fill(rig.settings(1), 1000), await fill(rig.settings(2), 100_000)
    with rig.service() as service:
        async with (
            Connection(f"{service.url}/agents/agent-1") as small,
            Connection(f"{service.url}/agents/agent-2") as large,
        ):
            for name, method, params in [
                ("GetTask", "GetTask", lambda task_id: {"id": task_id}),
                ("ListTasks", "ListTasks", lambda _: {}),
                ("ListTasks by state", "ListTasks", lambda _: {"status": "TASK_STATE_WORKING"}),
                ("ListTasks by context", "ListTasks", lambda task_id: {"contextId": task_id}),
            ]:
                took = await medians(
                    30,
                    {
                        "small": partial(small.call, method, params(few)),
                        "large": partial(large.call, method, params(many)),
                    },
                )
                table.ratio(f"{name}, 100,000 tasks / 1,000", took["large"], took["small"], "ms", at_most=2)
            for query in OPERATOR_QUERIES:
                path = f"/operator/tasks?{query}"
                took = await medians(
                    30, {"small": partial(small.get, path), "large": partial(large.get, path)}
                )
                name = f"An operator's list, {query or 'of all'}, 100,000 tasks / 1,000"
                table.ratio(name, took["large"], took["small"], "ms", at_most=2)


async def idle_cpu(service):
    """The CPU seconds of the process and of Temporal over a minute, which has two heartbeats."""
    python, *children = family(service.pid)
    [temporal] = [child for child in children if "start-dev" in child.cmdline()]
    processes = {"Python": [python], "Temporal": [temporal]}
    for _ in range(60):  # Temporal goes on for a while with what it has queued.
        used = cpu_seconds([python, temporal])
        await asyncio.sleep(10)
        if cpu_seconds([python, temporal]) - used < 0.5:
            break
    await asyncio.sleep(30)
    before = {name: cpu_seconds(each) for name, each in processes.items()}
    await asyncio.sleep(60)
    return {name: cpu_seconds(each) - before[name] for name, each in processes.items()}


async def leave_waiting(service, wait, label, base):
    """Makes 10,000 tasks wait, and compares the idle CPU with `base`. Returns 20 lists of their ids."""

    async def some(number):
        async with Connection(f"{service.url}/agents/agent-{number % 5}") as agent:
            return [await wait(agent) for _ in range(500)]

    ids = await asyncio.gather(*map(some, range(20)))
    for name, seconds in (await idle_cpu(service)).items():
        table.ratio(f"{name}'s CPU in an idle minute, {label} / none", seconds, base[name], "s", at_most=1.25)
    return ids


async def sleepers(folder, model_url):
    with Rig(folder, model_url, extras=[SLEEPS] * 5).service() as service:
        await leave_waiting(service, Connection.sleep, "10,000 asleep", await idle_cpu(service))


async def soak(folder, model_url):
    with Rig(folder, model_url, extras=[DELEGATES + MCP_TOOL + SLEEPS, *[SLEEPS] * 4]).service() as service:
        urls = [f"{service.url}/agents/agent-{number % 5}" for number in range(500)]
        empty = await idle_cpu(service)
        parked = await leave_waiting(service, Connection.park, "10,000 parked", empty)
        await leave_waiting(service, Connection.sleep, "10,000 more asleep", empty)
        async with AsyncExitStack() as stack:
            for number, url in enumerate(urls):
                stream = await stack.enter_async_context(Connection(url))
                await stream.request("SubscribeToTask", {"id": parked[number % 5][number // 5]})
            agents = [await stack.enter_async_context(Connection(url)) for url in urls[:15]]
            jobs = [agent.plain for agent in agents]
            jobs[0], jobs[5] = agents[0].tools, agents[5].hop  # These two are connected to agent-0.
            began, sizes = time.monotonic(), []
            while time.monotonic() < began + 600:
                await repeat(jobs, 60)
                sizes.append(megabytes(service.pid))
    table.ratio("Soak with 500 streams, minute 10 / 5", sizes[-1], sizes[4], "MB", at_most=1.05)
    table.note(f"By minute: {' '.join(f'{size:.0f}' for size in sizes)}")
