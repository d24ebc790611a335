"""What the operator's commands do. They go to the store and Temporal, also while the service runs."""

from collections.abc import AsyncGenerator
from contextlib import asynccontextmanager
from datetime import UTC, datetime

import anyio
from pydantic_core import to_jsonable_python

from tiny_harness import wire
from tiny_harness.config import Settings
from tiny_harness.durable.connection import attach
from tiny_harness.durable.dispatcher import open_dispatcher
from tiny_harness.durable.temporal import Temporal
from tiny_harness.errors import HarnessError
from tiny_harness.store.queries import Filter
from tiny_harness.store.rows import UnknownTask
from tiny_harness.store.store import Store, open_store
from tiny_harness.task.transcript import JsonObject
from tiny_harness.task_service import TaskEnded, cancel


async def list_tasks(settings: Settings, *, state: str | None = None, limit: int = 50) -> list[JsonObject]:
    async with _store(settings) as store:
        tasks, _ = await store.queries.page(Filter(state=state), limit)
    return [
        {
            "id": task.id,
            "state": task.state.value,
            "participant": task.reporter,
            "context_id": task.context_id,
            "goal": task.goal,
            "updated_at": datetime.fromtimestamp(task.status.at, UTC).isoformat(timespec="seconds"),
        }
        for task in tasks
    ]


async def show_task(settings: Settings, task_id: str) -> JsonObject:
    async with _store(settings) as store:
        task = await store.get(task_id)
        snapshot = await store.queries.snapshot(task)
        transcript = await store.conversations.transcript(task_id)
    return {
        "task": wire.to_json(wire.task_to_wire(snapshot)),
        "transcript": to_jsonable_python(transcript),
    }


async def cancel_task(settings: Settings, task_id: str) -> None:
    async with _store(settings) as store, attach(settings) as client:
        try:
            task = await store.change(task_id, cancel)
        except TaskEnded:
            raise HarnessError(f"The task {task_id} has already ended.") from None
        if client:  # Otherwise the next start wakes it.
            async with open_dispatcher(Temporal(client, settings), store) as dispatcher:
                dispatcher.dispatch(task)


async def purge_task(settings: Settings, task_id: str) -> None:
    async with _store(settings) as store:
        task = await store.get(task_id)
        if not task.state.terminal:
            raise HarnessError(f"The task {task_id} is {task.state}. Cancel it first.")
        if task.open_calls:
            raise HarnessError(
                f"The task {task_id} is still canceling its delegations. Try again when it has."
            )
        await store.upkeep.purge(task_id)


async def delete_schedule(settings: Settings) -> bool:
    async with attach(settings) as client:
        if client is None:
            raise HarnessError("The embedded Temporal server is not running. Do this while the service runs.")
        return await Temporal(client, settings).delete_heartbeat()


@asynccontextmanager
async def _store(settings: Settings) -> AsyncGenerator[Store]:
    if not (settings.store.url_env or await anyio.Path(settings.sqlite_path).exists()):
        raise HarnessError(
            f"There is no store at {settings.sqlite_path}. Give the --state-dir of the service."
        )
    try:
        async with open_store(settings) as store:
            yield store
    except UnknownTask:
        raise HarnessError(
            f"The agent {settings.agent.id} has no such task. `tasks list` shows them."
        ) from None
