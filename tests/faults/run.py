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

from tests.faults.audit import audit, outcomes_of
from tests.faults.customer import Customer
from tests.support.process import state_of

WAVE_SECONDS = 3
SETTLE_SECONDS = 90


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
    deployment = kind(folder, seed, env)
    try:
        await anyio.to_thread.run_sync(deployment.start)
        faults = [*itertools.islice(itertools.cycle(deployment.kills), kills)]
        faults += deployment.other_faults * max(1, kills // 10)
        dice.shuffle(faults)
        async with _client(deployment.url) as http, anyio.create_task_group() as group:

            async def arrive(customer, delay):
                await anyio.sleep(delay)
                await customer.see_through(http)

            for number, fault in enumerate(faults):
                # Or a slow machine would build a backlog, and the time to resume would measure that.
                await _calm(deployment, busy=5, deadline=anyio.current_time() + SETTLE_SECONDS)
                for customer in customers[number :: len(faults)]:
                    group.start_soon(arrive, customer, dice.uniform(0, WAVE_SECONDS))
                await anyio.sleep(dice.uniform(1, WAVE_SECONDS))
                earlier = len(deployment.resumed_after)
                await anyio.to_thread.run_sync(fault)
                waits = deployment.resumed_after[earlier:]
                resumed = f": {len(waits)} tasks resumed within {max(waits):.1f} s" if waits else ""
                say(f"{number + 1}/{len(faults)} {fault.__name__}{resumed}")
            group.cancel_scope.deadline = anyio.current_time() + SETTLE_SECONDS
        # The children of canceled tasks end a little later.
        await _calm(deployment, busy=0, deadline=group.cancel_scope.deadline)
    finally:
        await anyio.to_thread.run_sync(deployment.close)
    effects, logs = Counter(journal.read_text().split()), deployment.logs()
    (folder / "log").write_text("\n".join(map(json.dumps, logs)))
    figures = {
        "tasks": tasks,
        "of them delegated": sum(customer.relayed for customer in customers),
        **Counter(state_of(customer.final).lower() for customer in customers if customer.final),
        **Counter(fault.__name__.replace("_", " ") for fault in faults),
        "model errors and stalls": sum("model call failed" in record["msg"] for record in logs),
        "store errors": sum("The store" in record["msg"] for record in logs),
        "refunds paid": effects.total(),
        "refunds reported unknown": sum("unknown" in (outcomes_of(c) or "") for c in customers),
        "streams": sum(bool(seen) for customer in customers for seen in customer.streams),
        "seconds": round(time.monotonic() - began),
    }
    return Report(audit(customers, deployment, effects, logs), figures, deployment.resumed_after)


async def _calm(deployment, busy, deadline):
    with anyio.move_on_at(deadline):
        while len(await anyio.to_thread.run_sync(deployment.busy_tasks)) > busy:  # noqa: ASYNC110
            await anyio.sleep(0.2)


def _customer(order, dice):
    return Customer(
        order,
        kind=dice.choice(["tell", "tell", "ask", "refund", "refund", "refund", "refund_large"]),
        relayed=dice.random() < 0.3,
        approves=dice.random() < 0.8,
        cancels_after=dice.randrange(6) if dice.random() < 0.1 else None,
    )


def _client(url):
    headers = {"A2A-Version": "1.0", "X-Participant-Id": "alice"}
    limits = httpx.Limits(max_connections=None)
    # No read timeout: connecting again would hide a stream that has stopped for good.
    return httpx.AsyncClient(base_url=url, headers=headers, limits=limits, timeout=None, trust_env=False)
