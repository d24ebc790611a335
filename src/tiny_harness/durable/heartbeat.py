"""An agent's periodic upkeep. Each worker does it by its own clock, which costs Temporal no action."""

import time

import anyio

from tiny_harness.agent.agent import Agent
from tiny_harness.concurrency import racing
from tiny_harness.durable.dispatcher import Dispatcher
from tiny_harness.store.database import StoreUnavailable
from tiny_harness.telemetry.logs import get_logger

log = get_logger(__name__)


async def keep_beating(agent: Agent, dispatcher: Dispatcher) -> None:
    interval = agent.settings.heartbeat.interval
    while True:
        # At whole multiples of the interval, so that frequent restarts do not put a long one off for ever.
        await anyio.sleep(interval - time.time() % interval)
        if not agent.stopping.is_set():
            await beat(agent, dispatcher)


async def beat(agent: Agent, dispatcher: Dispatcher) -> None:
    """A failure is logged, and the next beat tries again."""
    upkeep = agent.store.upkeep
    try:
        async with racing(agent.stopping.wait):
            await upkeep.strand_overdue()
            await dispatcher.wake_stranded()
            await agent.store.deletion.prune(older_than=agent.settings.retention.tasks)
            await agent.store.audit.prune(older_than=agent.settings.retention.audit)
            await agent.store.spending.prune()
            await agent.store.refresh_metrics()
            if await dispatcher.temporal.is_reachable():  # An old `last_heartbeat` tells of that too.
                await upkeep.beat()
    except Exception as error:
        log.warning("the heartbeat failed: %s", error, exc_info=not isinstance(error, StoreUnavailable))
