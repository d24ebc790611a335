"""A task to and from its rows, inside a transaction that the caller holds."""

import functools
import time
from dataclasses import dataclass, field

from pydantic import TypeAdapter
from sqlalchemy import Connection, delete, select, update

from tiny_harness.store import files
from tiny_harness.store.statement import Statement, insert_into
from tiny_harness.store.tables import approvals, calls, entries, events, flags, micros, tasks, turns, webhooks
from tiny_harness.task import details, troubles
from tiny_harness.task.calls import Call
from tiny_harness.task.events import Event, in_history
from tiny_harness.task.states import State
from tiny_harness.task.task import Task
from tiny_harness.task.transcript import Entry

EVENT: TypeAdapter[Event] = TypeAdapter(Event)
ENTRY: TypeAdapter[Entry] = TypeAdapter(Entry)

_FARTHEST_SECONDS = 100 * 365 * 86400
"""A caller chooses the deadline, and a column cannot hold just any time."""

TaskRow = tuple[str, int, int, int, int, int]
TASK_ROWS = select(
    tasks.c.body, tasks.c.version, tasks.c.seq, tasks.c.attempt, tasks.c.pending_wake, tasks.c.text_from
)

_LOAD_SQL = """
    SELECT body, version, seq, attempt, pending_wake, text_from, busy, wake_at, EXISTS (
        SELECT 1 FROM harness_calls c
        WHERE c.agent = t.agent AND c.conversation = t.conversation AND c.doubt IS NOT NULL
        AND (c.task != t.task OR c.state IN ('done', 'settled'))
    ) FROM harness_tasks t WHERE agent = :agent AND task = :task
"""
_LOAD = Statement[tuple[*TaskRow, bool, int | None, bool]](_LOAD_SQL)
# Streamed text and wake marks are written without the task's lock.
_LOAD_TO_CHANGE = Statement[tuple[*TaskRow, bool, int | None, bool]](_LOAD_SQL, locks=True)
_LOAD_CALLS = Statement[tuple[int, str]](
    "SELECT number, body FROM harness_calls "
    "WHERE agent = :agent AND task = :task AND number BETWEEN :first AND :last"
)
_ADD_TASK = insert_into(
    "harness_tasks",
    "agent, task, reporter, user_id, context, conversation, batch, created_at, "
    "version, seq, attempt, pending_wake, text_from, state, status_at, busy, wake_at, body",
)
_SAVE_CALLS = insert_into(
    "harness_calls",
    "agent, task, number, conversation, state, doubt, unknown_at, body",
    "ON CONFLICT (agent, task, number) "
    "DO UPDATE SET state = excluded.state, doubt = excluded.doubt, unknown_at = excluded.unknown_at, "
    "body = excluded.body",
)
ADD_EVENTS = insert_into("harness_events", "agent, task, seq, kind, in_history, message_key, body")
_ADD_ENTRIES = insert_into("harness_entries", "agent, task, position, kind, body")
_ADD_FLAGS = insert_into("harness_flags", "agent, task, flag, user_id, state, status_at")
_CLEAR_FLAGS = Statement[None]("DELETE FROM harness_flags WHERE agent = :agent AND task = :task")
_TALLY = insert_into(
    "harness_tallies",
    "agent, reporter, state, tasks",
    "ON CONFLICT (agent, reporter, state) DO UPDATE SET tasks = harness_tallies.tasks + excluded.tasks",
)


class UnknownTask(Exception):
    """There is no such task, or it is somebody else's."""


@dataclass
class Stored:
    """A task beside what the database has of it, so that a save writes only what has changed."""

    task: Task
    state: State | None = None
    """None for a task that is new."""
    call_bodies: dict[int, str] = field(default_factory=dict[int, str])
    indexed: dict[str, object] = field(default_factory=dict[str, object])
    """The columns that change and are in an index."""
    flags: list[dict[str, object]] = field(default_factory=list[dict[str, object]])


def lock_name(agent: str, task_id: str) -> str:
    return f"{agent}/{task_id}"


def load(
    connection: Connection, agent: str, task_id: str, *, all_calls: bool, to_change: bool = False
) -> Stored:
    """Without `all_calls`, only those of the last step are loaded."""
    for row in (_LOAD_TO_CHANGE if to_change else _LOAD).rows(connection, {"agent": agent, "task": task_id}):
        task = (stored := from_row(connection, row[:-3], all_calls=all_calls)).task
        task.has_doubts, stored.flags = bool(row[-1]), _flag_rows(task)
        stored.indexed = {
            "pending_wake": task.pending_wake,
            "state": task.state.value,
            "status_at": micros(task.status.at),
            "busy": bool(row[-3]),
            "wake_at": row[-2],
        }
        return stored
    raise UnknownTask


def from_row(connection: Connection, row: TaskRow, *, all_calls: bool) -> Stored:
    task = Task.model_validate_json(row[0])
    task.version, task.seq, task.attempt, task.pending_wake, task.text_from = row[1:]
    stored = Stored(task, task.state)
    _load_calls(connection, stored, first=0 if all_calls else task.first_call)
    return stored


def save(connection: Connection, stored: Stored, message_key: str | None = None) -> None:
    task, was, changed = stored.task, stored.state, _changed_calls(stored)
    troubles.note_calls(task)
    if any(event.kind == "status" for event in task.new_events):
        _load_calls(connection, stored, first=details.first_shown(task))
        details.add_to_events(task)
    key = {"agent": task.agent, "task": task.id}
    columns = _task_row(task)
    differing = tuple(name for name, value in stored.indexed.items() if columns[name] != value)
    (_save_task(differing) if was else _ADD_TASK).run(connection, [key | columns])
    _SAVE_CALLS.run(connection, [key | row for row in changed])
    ADD_EVENTS.run(connection, [key | event_row(event, message_key) for event in task.new_events])
    _ADD_ENTRIES.run(connection, [key | _entry_row(*placed) for placed in task.new_entries.items()])
    if (flagged := _flag_rows(task)) != stored.flags:
        _CLEAR_FLAGS.run(connection, [key])
        _ADD_FLAGS.run(connection, [key | row for row in flagged])
    files.attach(connection, task)
    if is_pushed(task):
        idle = (webhooks.c.agent == task.agent, webhooks.c.task == task.id, webhooks.c.due_at.is_(None))
        connection.execute(update(webhooks).where(*idle).values(due_at=micros(time.time())))
    if was != task.state:
        _tally(connection, task, {task.state: 1, **({was: -1} if was else {})})


def erase(connection: Connection, task: Task) -> None:
    for table in (approvals, turns, webhooks, events, entries, calls, flags, tasks):
        connection.execute(delete(table).where(table.c.agent == task.agent, table.c.task == task.id))
    _tally(connection, task, {task.state: -1})


def is_pushed(task: Task) -> bool:
    return task.has_webhooks and any(event.kind == "status" for event in task.new_events)


def event_row(event: Event, message_key: str | None = None) -> dict[str, object]:
    return {
        "seq": event.seq,
        "kind": event.kind,
        "in_history": in_history(event),
        "message_key": message_key if event.kind == "message" else None,
        "body": EVENT.dump_json(event).decode(),
    }


@functools.cache
def _save_task(indexed: tuple[str, ...]) -> Statement[None]:
    """SQLite writes the index of each column that is set, even to the value that it had."""
    names = ("version", "seq", "attempt", "text_from", "body", *indexed)
    values = ", ".join(f"{name} = :{name}" for name in names)
    return Statement(f"UPDATE harness_tasks SET {values} WHERE agent = :agent AND task = :task")


def _task_row(task: Task) -> dict[str, object]:
    seconds = None if (is_busy := task.is_busy) else task.seconds_to_work()
    return {
        "reporter": task.reporter,
        "user_id": task.user_id,
        "context": task.context_id,
        "conversation": task.conversation.key,
        "batch": task.batch,
        "created_at": micros(task.created_at),
        "version": task.version,
        "seq": task.seq,
        "attempt": task.attempt,
        "pending_wake": task.pending_wake,
        "text_from": task.text_from,
        "state": task.state.value,
        "status_at": micros(task.status.at),
        "busy": is_busy,
        "wake_at": None if seconds is None else micros(time.time() + min(seconds, _FARTHEST_SECONDS)),
        "body": task.model_dump_json(),
    }


def _flag_rows(task: Task) -> list[dict[str, object]]:
    return [
        {
            "flag": flag,
            "user_id": task.user_id,
            "state": task.state.value,
            "status_at": micros(task.status.at),
        }
        for flag in (*troubles.troubles_of(task), troubles.wait_of(task))
        if flag
    ]


def _entry_row(position: int, entry: Entry) -> dict[str, object]:
    return {"position": position, "kind": entry.kind, "body": ENTRY.dump_json(entry).decode()}


def _load_calls(connection: Connection, stored: Stored, first: int) -> None:
    """From `first` up to those that are loaded already."""
    task = stored.task
    if first < (end := min(task.calls, default=task.call_count)):
        where = {"agent": task.agent, "task": task.id, "first": first, "last": end - 1}
        for number, body in _LOAD_CALLS.rows(connection, where):
            task.calls[number], stored.call_bodies[number] = Call.model_validate_json(body), body


def _changed_calls(stored: Stored) -> list[dict[str, object]]:
    task = stored.task
    return [
        {
            "number": number,
            "conversation": task.conversation.key,
            "state": call.state.value,
            # A repeat that took over a key is listed too, as its success ends the doubt.
            "doubt": call.fingerprint
            if call.in_doubt or call.entry.settled or call.key != f"{task.id}.{number}"
            else None,
            "unknown_at": micros(call.entry.ended_at or 0) if call.is_unknown else None,
            "body": body,
        }
        for number, call in task.calls.items()
        if (body := call.model_dump_json()) != stored.call_bodies.get(number)
    ]


def _tally(connection: Connection, task: Task, changes: dict[State, int]) -> None:
    # Sorted, so that two transactions never take these row locks in opposite orders.
    whose = {"agent": task.agent, "reporter": task.reporter}
    rows = [{**whose, "state": state.value, "tasks": change} for state, change in sorted(changes.items())]
    _TALLY.run(connection, rows)
