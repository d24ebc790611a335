"""What the operator's commands do. They go to the store and Temporal, also while the service runs."""

from collections.abc import AsyncGenerator, Callable
from contextlib import asynccontextmanager
from datetime import UTC, datetime

import anyio
import anyio.to_thread
from pydantic_core import to_jsonable_python

from tiny_harness import approval_service, wire
from tiny_harness.agent.plugins.loading import load_plugins, screen_of
from tiny_harness.agent.screens.screen import Refused
from tiny_harness.agent.tools.results import as_untrusted
from tiny_harness.config import Settings
from tiny_harness.durable.connection import attach
from tiny_harness.durable.dispatcher import open_dispatcher
from tiny_harness.durable.temporal import Temporal
from tiny_harness.errors import HarnessError
from tiny_harness.store.audit import Audit
from tiny_harness.store.database import open_database
from tiny_harness.store.queries import Filter
from tiny_harness.store.rows import UnknownTask
from tiny_harness.store.store import Store, open_store
from tiny_harness.task.approvals import Approval, Decision
from tiny_harness.task.audit import AuditEntry
from tiny_harness.task.calls import Call
from tiny_harness.task.decisions import AlreadyDecided, BadEdit
from tiny_harness.task.people import Participant
from tiny_harness.task.task import Task
from tiny_harness.task.transcript import JsonObject
from tiny_harness.task_service import TaskEnded, TaskService, cancel


async def list_tasks(settings: Settings, *, state: str | None = None, limit: int = 50) -> list[JsonObject]:
    async with _store(settings) as store:
        tasks, _ = await store.queries.page(Filter(state=state), limit)
    return [
        {
            "id": task.id,
            "state": task.state.value,
            "participant": task.reporter,
            "user": task.user_id,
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
        audit = await store.audit.of(task_id)
    return {
        "task": wire.to_json(wire.task_to_wire(snapshot._replace(url=settings.base_url))),
        "user": to_jsonable_python(task.user),
        "calls": [_describe(call) for _, call in sorted(task.calls.items())],
        "transcript": to_jsonable_python(transcript),
        "audit": to_jsonable_python(audit),
    }


async def cancel_task(settings: Settings, task_id: str) -> None:
    async with _store(settings) as store, _waking(settings, store) as wake:
        try:
            wake(await store.change(task_id, cancel))
        except TaskEnded:
            raise HarnessError(f"The task {task_id} has already ended.") from None


async def settle_call(
    settings: Settings, task_id: str, call: str, by: Participant, *, happened: bool, result: str = ""
) -> None:
    """`call` is its number in the task, or the id that the model gave it."""

    def settle(task: Task) -> None:
        unknown = [each for _, each in sorted(task.calls.items()) if each.is_unknown]
        named = [each for each in task.calls.values() if call == str(each.number)]
        named = named or [each for each in unknown if call == each.tool_call.id]
        if len(named) != 1 or not named[0].is_unknown:
            choices = ", ".join(f"{each.number} ({each.tool})" for each in unknown)
            cure = f"Name one of these by its number: {choices}." if unknown else "This task has none."
            raise HarnessError(f"Only a call whose outcome is unknown and unsettled can be settled. {cure}")
        if named[0].is_open:
            raise HarnessError(
                "The agent is still checking or canceling that call. Try again when it is done."
            )
        text = result and as_untrusted(result, settings.tools.max_result_bytes)
        named[0].settle(text, "command", by, happened=happened)

    async with _store(settings) as store:
        await store.change(task_id, settle)


def _describe(call: Call) -> JsonObject:
    entry = call.entry
    outcome = {"state": call.state.value, "outcome": entry.outcome, "settled": entry.settled}
    return {
        "number": call.number,
        "id": call.tool_call.id,
        "tool": call.tool,
        "key": call.key,
        "late_result": call.late_result,
        **outcome,
    }


async def list_approvals(settings: Settings) -> list[Approval]:
    """The open requests, the oldest first."""
    async with _store(settings) as store:
        page = await store.approvals.page(None, after=None)
        found = page.approvals
        while page.has_more:
            found += (page := await store.approvals.page(None, after=found[-1].id)).approvals
    return found


async def decide_approval(settings: Settings, approval_id: str, decision: Decision, by: Participant) -> bool:
    """False if this agent has no such request."""
    async with _store(settings) as store:
        if not await store.approvals.find(approval_id):
            return False
        has_words = decision.text or decision.arguments
        plugins = await anyio.to_thread.run_sync(load_plugins, settings) if has_words else ()
        on_message = screen_of(settings, plugins, "on_message")
        async with _waking(settings, store) as wake:
            try:
                wake(await approval_service.decide(store, approval_id, decision, by, "command", on_message))
            except approval_service.OwnRequest:
                raise HarnessError(
                    f"The request is {by.id}'s own, so somebody else must decide it."
                ) from None
            except approval_service.UnknownApproval:
                return False
            except (AlreadyDecided, BadEdit, Refused) as error:
                raise HarnessError(str(error)) from None
    return True


async def audit_entries(
    settings: Settings, *, since: float = 0, user: str | None = None
) -> AsyncGenerator[AuditEntry]:
    """The oldest first. `since` is in seconds since the epoch."""
    async with open_database(await _existing(settings)) as database:
        async for entry in Audit(database, settings.agent.id).entries(since, user):
            yield entry


async def purge_task(settings: Settings, task_id: str) -> None:
    async with _store(settings) as store:
        task = await store.get(task_id)
        if not task.state.terminal:
            raise HarnessError(f"The task {task_id} is {task.state}. Cancel it first.")
        if task.open_calls:
            raise HarnessError(
                f"The task {task_id} is still canceling or checking its calls. Try again when it has."
            )
        await store.upkeep.purge(task_id)


async def list_schedules(settings: Settings) -> list[JsonObject]:
    """`next_run` is Temporal's word, so there is none while the embedded server is not running."""
    from tiny_harness.durable.schedules import next_run

    listed: list[JsonObject] = []
    async with _store(settings) as store, attach(settings) as client:
        for entry in settings.schedules:
            last = await store.queries.last_scheduled(entry.owner, entry.context_id)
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
                }
            )
    return listed


async def run_schedule(settings: Settings, schedule_id: str) -> str:
    """The id of the new task. A worker takes it up."""
    from tiny_harness.schedules import entry_named, run_now

    entry = entry_named(settings, schedule_id)
    async with (
        _store(settings) as store,
        _temporal(settings) as temporal,
        open_dispatcher(temporal, store) as dispatcher,
    ):
        tasks = TaskService(settings, settings.base_url, store, dispatcher, anyio.Event())
        return await run_now(tasks, entry)


async def delete_schedule(settings: Settings) -> list[str]:
    """Delete all the agent's schedules, and return their names."""
    async with _temporal(settings) as temporal:
        return await temporal.delete_schedules()


@asynccontextmanager
async def _temporal(settings: Settings) -> AsyncGenerator[Temporal]:
    async with attach(settings) as client:
        if client is None:
            raise HarnessError("The embedded Temporal server is not running. Do this while the service runs.")
        yield Temporal(client, settings)


@asynccontextmanager
async def _waking(settings: Settings, store: Store) -> AsyncGenerator[Callable[[Task], None]]:
    """Gives a function that has a changed task acted on."""
    async with attach(settings) as client:
        if client is None:  # The next start wakes it.
            yield lambda _: None
        else:
            async with open_dispatcher(Temporal(client, settings), store) as dispatcher:
                yield dispatcher.dispatch


async def _existing(settings: Settings) -> Settings:
    if not (settings.store.url_env or await anyio.Path(settings.sqlite_path).exists()):
        raise HarnessError(
            f"There is no store at {settings.sqlite_path}. Give the --state-dir of the service."
        )
    return settings


@asynccontextmanager
async def _store(settings: Settings) -> AsyncGenerator[Store]:
    try:
        async with open_store(await _existing(settings)) as store:
            yield store
    except UnknownTask:
        raise HarnessError(
            f"The agent {settings.agent.id} has no such task. `tasks list` shows them."
        ) from None
