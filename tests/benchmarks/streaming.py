"""Many users who each read a long answer as the model writes it."""

import asyncio
import time
from statistics import median

import psutil

from tests.benchmarks import table
from tests.benchmarks.client import Connection
from tests.benchmarks.rig import shop
from tests.benchmarks.sampling import cpu_seconds, percentile, timed

USERS, ARRIVAL_SECONDS = 200, 20
RATE, ANSWER_SECONDS = 50, 20


async def streams(folder, model_url):
    async def user(number):
        await asyncio.sleep(number * ARRIVAL_SECONDS / USERS)
        async with Connection(url, f"user-{number}") as agent:
            return await agent.stream(RATE * ANSWER_SECONDS, RATE)

    with shop(folder, model_url) as (service, url):
        table.note(f"Our process is {service.pid}.")
        groups = {
            "our process": [psutil.Process(service.pid)],
            "Temporal": service.descendants(),
            "the model server": [child for child in psutil.Process().children() if child.pid != service.pid],
            "the clients": [psutil.Process()],
        }
        async with Connection(url, "bystander") as bystander:
            (await bystander.stream(10, RATE)).check()
            began, before = time.perf_counter(), {name: cpu_seconds(group) for name, group in groups.items()}
            waits = []
            async with asyncio.TaskGroup() as tasks:
                users = [tasks.create_task(user(number)) for number in range(USERS)]
                while not all(task.done() for task in users):
                    await asyncio.sleep(0.5)
                    waits.append(await timed(bystander.plain))
        seconds = time.perf_counter() - began
        shares = [f"{name} {(cpu_seconds(groups[name]) - before[name]) / seconds:.0%}" for name in groups]
    table.note(f"Of one core, over {seconds:.0f} s: {', '.join(shares)}.")
    _report([task.result() for task in users], waits)


def _report(answers, waits):
    for answer in answers:
        answer.check()
    first = [answer.updates[0] for answer in answers]
    rates = [len(answer.updates) / answer.seconds for answer in answers]
    whole = [answer.seconds for answer in answers]
    name = f"{USERS} streams"
    table.figure(f"{name}: first token, 95th percentile", percentile(first, 95), "s", at_most=1)
    table.figure(f"{name}: updates, 5th percentile", percentile(rates, 5), "/s", at_least=3)
    table.figure(f"{name}: a bystander's slowest plain reply", max(waits), "s", at_most=1)
    table.ratio(f"{name}: slowest answer / the model's time", max(whole), ANSWER_SECONDS, "s", at_most=1.05)
    table.note(
        f"Medians: first token {median(first):.2f} s, updates {median(rates):.1f} /s, "
        f"bystander {median(waits):.2f} s, answer {median(whole):.1f} s."
    )
