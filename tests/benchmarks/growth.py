"""What a task costs when it is ten times as long."""

import psutil

from tests.benchmarks import table
from tests.benchmarks.client import Connection
from tests.benchmarks.rig import shop
from tests.benchmarks.sampling import cpu_seconds, family, quiet

CALLS = 50
TOKENS, RATE = 1000, 500
SMALL_RUNS = 3
"""The small task is repeated, because CPU time is counted in steps of 10 ms."""


async def growth(folder, model_url):
    async def cost(job, size, runs=1):
        """CPU seconds and megabytes for each run, up to the end of what it leaves running."""
        await quiet(family(service.pid))
        cpu, written = cpu_seconds([process]), process.io_counters().write_bytes
        for _ in range(runs):
            async with Connection(url) as agent:
                await job(agent, size)
        await quiet(family(service.pid))
        written = process.io_counters().write_bytes - written
        return (cpu_seconds([process]) - cpu) / runs, written / 1e6 / runs

    with shop(folder, model_url) as (service, url):
        table.note(f"Our process is {service.pid}.")
        process = psutil.Process(service.pid)
        for what, job, size in [("calls", Connection.tools, CALLS), ("tokens", _answer, TOKENS)]:
            await cost(job, size // 10)  # The first use of anything costs more.
            small, large = await cost(job, size, SMALL_RUNS), await cost(job, size * 10)
            sizes = f"{size * 10:,} {what} / {size:,}"
            table.ratio(f"CPU, {sizes}", large[0], small[0], "s", at_most=13)
            table.ratio(f"Bytes written, {sizes}", large[1], small[1], "MB", at_most=13)


async def _answer(agent, count):
    (await agent.stream(count, RATE)).check()
