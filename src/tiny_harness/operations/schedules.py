"""Listing, running and deleting an agent's schedules."""

from collections.abc import AsyncGenerator
from contextlib import asynccontextmanager
from datetime import datetime

import anyio

from tiny_harness.config import Settings
from tiny_harness.durable.connection import attach
from tiny_harness.durable.dispatcher import open_dispatcher
from tiny_harness.durable.schedules import next_run
from tiny_harness.durable.temporal import Temporal
from tiny_harness.errors import ConfigError, HarnessError
from tiny_harness.operations.fleet import Fleet, Member, Operator, has_store
from tiny_harness.schedules import entry_named, run_now
from tiny_harness.store.audit import Audit
from tiny_harness.store.database import open_database
from tiny_harness.task.transcript import JsonObject
from tiny_harness.task_service import TaskService


async def list_schedules(member: Member) -> list[JsonObject]:
    """`next_run` is Temporal's word, so there is none while the embedded server is not running."""
    settings, listed = member.settings, list[JsonObject]()
    async with attach(settings) as client:
        for entry in settings.schedules:
            last = await member.store.queries.last_scheduled(entry.owner, entry.context_id)
            began = last and datetime.fromtimestamp(last.created_at, entry.zone)
            firings = await Temporal(client, settings).next_firings(entry.id) if client else []
            due = next_run(entry, firings)
            listed.append(
                {
                    "id": entry.id,
                    "cron": entry.cron,
                    "timezone": entry.timezone,
                    "participant": entry.owner,
                    "next_run": due and due.isoformat(),
                    "last_run": began and began.isoformat(timespec="seconds"),
                    "last_task": last and last.id,
                    "last_state": last and last.state.value,
                    "agent": member.id,
                }
            )
    return listed


async def run_schedule(fleet: Fleet, schedule_id: str, by: Operator) -> str:
    """The id of the new task. A worker takes it up."""
    fleet.require_all()
    having = [
        each for each in fleet.chosen if any(entry.id == schedule_id for entry in each.settings.schedules)
    ]
    if len(having) > 1:
        ids = ", ".join(each.id for each in having)
        raise ConfigError(f"Several agents have that schedule. Say which with --agent: {ids}.")
    member = (having or fleet.chosen)[0]
    settings, store = member.settings, member.store
    entry = entry_named(settings, schedule_id)
    async with _temporal(settings) as temporal, open_dispatcher(temporal, store) as dispatcher:
        task_id = await run_now(
            TaskService(settings, settings.base_url, store, dispatcher, anyio.Event()), entry
        )
        about = {"task_id": task_id, "user": entry.owner}
        await store.audit.add(by.entry("started", schedule_id).model_copy(update=about))
    return task_id


async def delete_schedules(settings: Settings, by: Operator | None = None) -> list[str]:
    """Delete all the agent's schedules, and return their names. A reload has no operator."""
    async with _temporal(settings, in_service=by is None) as temporal:
        deleted = await temporal.delete_schedules()
    if by and deleted and await has_store(settings):
        async with open_database(settings) as database:
            await Audit(database, settings.agent.id).add(by.entry("unscheduled", ", ".join(deleted)))
    return deleted


@asynccontextmanager
async def _temporal(settings: Settings, *, in_service: bool = False) -> AsyncGenerator[Temporal]:
    async with attach(settings, in_service=in_service) as client:
        if client is None:
            raise HarnessError("The embedded Temporal server is not running. Do this while the service runs.")
        yield Temporal(client, settings)
