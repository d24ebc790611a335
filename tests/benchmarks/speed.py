"""Latency and throughput, beside the peers."""

import time
from contextlib import AsyncExitStack
from functools import partial
from statistics import median

from tests.benchmarks import table
from tests.benchmarks.client import Connection
from tests.benchmarks.contenders import OURS, PEERS, contenders
from tests.benchmarks.sampling import medians, quiet, repeat

SAMPLES, LONG_SAMPLES = 25, 9
CLIENTS, ROUNDS, ROUND_SECONDS = 15, 3, 4


async def latency(folder, model_url, peers):
    with contenders(folder, model_url, peers) as running:
        table.note(f"Our process is {running[OURS].processes[0].pid}.")
        async with AsyncExitStack() as stack:
            agents = {name: await stack.enter_async_context(Connection(c.url)) for name, c in running.items()}
            front = await stack.enter_async_context(
                Connection(running[OURS].url.replace("agent-1", "agent-0"))
            )
            short = {("hop", OURS): front.hop}
            for name, agent in agents.items():
                short |= {("plain", name): agent.plain, ("tool", name): agent.tools}
            long = {("eight", name): partial(agent.tools, 8) for name, agent in agents.items()}
            took = await medians(SAMPLES, short) | await medians(LONG_SAMPLES, long)
    for name in peers:
        took["hop", name] = took["tool", name] + took["plain", name]
    for measure, job, limit in [
        ("Plain reply", "plain", 1.2),
        ("One tool", "tool", 1.2),
        ("Eight tools in a row", "eight", 1.0),
        ("One hop (a peer's one tool and plain reply)", "hop", 1.5),
    ]:
        _compare(measure, {name: took[job, name] for name in running}, "ms", min, at_most=limit)


async def throughput(folder, model_url, peers):
    # LangGraph does not take a task up again by itself after a crash, so it is not a durable service.
    with contenders(folder, model_url, [name for name in peers if name != "langgraph"]) as running:
        table.note(f"Our process is {running[OURS].processes[0].pid}.")
        for contender in running.values():
            await _tasks_a_second(contender, 1)
        rates = {name: [] for name in running}
        for _ in range(ROUNDS):
            for name, contender in running.items():
                rates[name].append(await _tasks_a_second(contender, ROUND_SECONDS))
    table.note("; ".join(f"{name} by round: {' '.join(f'{r:.1f}' for r in rates[name])}" for name in rates))
    middle = {name: median(rates[name]) for name in rates}
    _compare(f"One-tool tasks a second, {CLIENTS} clients", middle, "/s", max, at_least=1.2)


async def _tasks_a_second(contender, seconds):
    """The clock runs until the contender is idle, so work that is left for after the reply counts."""
    async with AsyncExitStack() as stack:
        users = [
            await stack.enter_async_context(Connection(contender.url, f"user-{number}"))
            for number in range(CLIENTS)
        ]
        began = time.perf_counter()
        done = await repeat([user.tools for user in users], seconds)
        return done / (await quiet(contender.processes) - began)


def _compare(measure, figures, unit, best, **target):
    ours = figures.pop(OURS)
    if not figures:
        table.figure(measure, ours, unit)
        return
    peer = best(figures, key=figures.get)
    table.ratio(f"{measure} / {PEERS[peer]}", ours, figures[peer], unit, **target)
    table.note(", ".join(f"{name} {value:.1f} {unit}" for name, value in figures.items()))
