"""How times, rates, CPU and memory are taken."""

import asyncio
import random
import time
from statistics import median, quantiles

import psutil

PAUSE = 0.08
"""Before each sample, so that it does not pay for what the one before left running."""
WARM_UP = 3


async def medians(samples, jobs):
    """Median milliseconds of each named job. Each round runs them all, in a new order."""
    times, shuffle = {name: [] for name in jobs}, random.Random(0)
    for _ in range(WARM_UP + samples):
        for name in shuffle.sample(list(jobs), len(jobs)):
            await asyncio.sleep(PAUSE)
            times[name].append(await timed(jobs[name]))
    return {name: median(taken[WARM_UP:]) * 1000 for name, taken in times.items()}


async def timed(job):
    began = time.perf_counter()
    await job()
    return time.perf_counter() - began


async def repeat(jobs, seconds):
    """Repeats each of `jobs` in a client of its own, and returns how many were done."""
    began, done = time.perf_counter(), 0

    async def client(job):
        nonlocal done
        while time.perf_counter() < began + seconds:
            await job()
            done += 1

    await asyncio.gather(*map(client, jobs))
    return done


async def quiet(processes):
    """Waits until the processes use under a fifth of a core, and returns the moment when that began."""
    async with asyncio.timeout(120):
        while True:
            moment, before = time.perf_counter(), cpu_seconds(processes)
            await asyncio.sleep(0.2)
            if cpu_seconds(processes) - before < 0.04:
                return moment


def family(pid):
    process = psutil.Process(pid)
    return [process, *process.children(recursive=True)]


def cpu_seconds(processes):
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def megabytes(pid):
    return psutil.Process(pid).memory_info().rss / 1e6


def percentile(values, rank):
    return quantiles(values, n=100, method="inclusive")[rank - 1]
