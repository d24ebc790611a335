"""The fault run: customers arrive in waves at real processes, and one fault falls into each wave.

The seed fixes the tasks, the faults, their order and the model's failures. The machine's timing decides
which instruction a fault interrupts.
"""

import itertools
import json
import random
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import anyio
import anyio.to_thread
import httpx

from tests.faults.audit import audit
from tests.faults.customer import Customer
from tests.faults.garage import Garage
from tests.support.process import state_of

WAVE_SECONDS = 3
SETTLE_SECONDS = 90
KINDS = {
    "tell": 3,
    "ask": 2,
    "refund": 6,
    "refund_large": 3,
    "sleep": 2,
    "sleep_long": 1,
    "estimate": 2,
    "estimate_urgent": 1,
}
"""With how many of 20 tasks are of each."""


@dataclass
class Report:
    broken: dict
    figures: dict
    resumed_after: list


async def run(kind, folder: Path, seed: int, tasks: int, kills: int, say=print) -> Report:
    dice, began = random.Random(seed), time.monotonic()
    customers = [_customer(f"order-{number}", dice) for number in range(tasks)]
    journal = folder / "journal"
    journal.touch()
    # Python would take a bytecode file that the "full" disk cut short for a whole one.
    env = {"FAULTS_SEED": str(seed), "FAULTS_JOURNAL": str(journal), "PYTHONDONTWRITEBYTECODE": "1"}
    deployment, garage = kind(folder, seed, env), Garage(journal, seed, customers)
    try:
        await anyio.to_thread.run_sync(deployment.start)
        faults = [*itertools.islice(itertools.cycle(deployment.kills), kills)]
        faults += deployment.other_faults * max(1, kills // 10)
        dice.shuffle(faults)
        async with _client(deployment.url) as http, anyio.create_task_group() as background:
            background.start_soon(garage.serve, http)
            deadline = await _waves(deployment, http, customers, faults, dice, say)
            background.cancel_scope.deadline = anyio.current_time() + SETTLE_SECONDS
            # The children and the checks of canceled tasks end a little later.
            await _calm(deployment.unfinished_tasks, at_most=0, deadline=deadline)
            garage.close()
    finally:
        await anyio.to_thread.run_sync(deployment.close)
    effects, logs = [*map(json.loads, journal.read_text().splitlines())], deployment.logs()
    settlements = deployment.rows("SELECT happened, calls FROM harness_settlements WHERE via = 'check'")
    calls = [json.loads(body) for (body,) in deployment.rows("SELECT body FROM harness_calls")]
    (folder / "log").write_text("\n".join(map(json.dumps, logs)))
    figures = {
        "tasks": tasks,
        "of them delegated": sum(customer.relayed for customer in customers),
        **Counter(state_of(customer.final).lower() for customer in customers if customer.final),
        **Counter(fault.__name__.replace("_", " ") for fault in faults),
        "model errors and stalls": sum("model call failed" in record["msg"] for record in logs),
        "store errors": sum("The store" in record["msg"] for record in logs),
        "refunds paid": sum(effect["kind"] == "refund" for effect in effects),
        "checks that found the effect": sum(count for happened, count in settlements if happened),
        "checks that found none": sum(count for happened, count in settlements if not happened),
        "of both, after a cancel": sum(call["state"] == "settled" for call in calls),
        "delegations cut off by a cancel, unknown": sum(
            call["tool"] == "ask_ledger" and call["entry"]["outcome"] == "unknown" and call["state"] == "done"
            for call in calls
        ),
        "checks that could not tell": sum("could not tell" in record["msg"] for record in logs),
        "sleeps": sum(call["tool"] == "sleep" for call in calls),
        "estimates asked for": sum(effect["kind"] != "refund" for effect in effects),
        **Counter(f"posts answered {reply}" for replies in garage.heard.values() for reply in replies),
        "posts tried again": garage.retries,
        "streams": sum(bool(seen) for customer in customers for seen in customer.streams),
        "seconds": round(time.monotonic() - began),
    }
    return Report(audit(customers, garage, deployment, effects, logs), figures, deployment.resumed_after)


async def _waves(deployment, http, customers, faults, dice, say):
    """Returns the time by which all must be over."""

    async def arrive(customer, delay):
        await anyio.sleep(delay)
        await customer.see_through(http)

    async with anyio.create_task_group() as group:
        for number, fault in enumerate(faults):
            # Or a slow machine would build a backlog, and the time to resume would measure that.
            await _calm(deployment.busy_tasks, at_most=5, deadline=anyio.current_time() + SETTLE_SECONDS)
            for customer in customers[number :: len(faults)]:
                group.start_soon(arrive, customer, dice.uniform(0, WAVE_SECONDS))
            await anyio.sleep(dice.uniform(1, WAVE_SECONDS))
            earlier = len(deployment.resumed_after)
            await anyio.to_thread.run_sync(fault)
            waits = deployment.resumed_after[earlier:]
            resumed = f": {len(waits)} tasks resumed within {max(waits):.1f} s" if waits else ""
            say(f"{number + 1}/{len(faults)} {fault.__name__}{resumed}")
        group.cancel_scope.deadline = anyio.current_time() + SETTLE_SECONDS
    return group.cancel_scope.deadline


async def _calm(tasks, at_most, deadline):
    with anyio.move_on_at(deadline):
        while len(await anyio.to_thread.run_sync(tasks)) > at_most:  # noqa: ASYNC110
            await anyio.sleep(0.2)


def _customer(order, dice):
    return Customer(
        order,
        kind=dice.choices([*KINDS], KINDS.values())[0],
        relayed=dice.random() < 0.3,
        approves=dice.random() < 0.8,
        cancels_after=dice.randrange(6) if dice.random() < 0.1 else None,
    )


def _client(url):
    headers = {"A2A-Version": "1.0", "X-Participant-Id": "alice"}
    limits = httpx.Limits(max_connections=None)
    # No read timeout: connecting again would hide a stream that has stopped for good.
    return httpx.AsyncClient(base_url=url, headers=headers, limits=limits, timeout=None, trust_env=False)
