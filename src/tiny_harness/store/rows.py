"""A task to and from its rows, inside a transaction that the caller holds."""

import time
from dataclasses import dataclass, field

from pydantic import TypeAdapter
from sqlalchemy import Connection, Row, bindparam, delete, insert, select, text, update

from tiny_harness.store.tables import calls, entries, events, micros, tasks, webhooks
from tiny_harness.task import details
from tiny_harness.task.calls import Call
from tiny_harness.task.events import Event, in_history
from tiny_harness.task.states import State
from tiny_harness.task.task import Task
from tiny_harness.task.transcript import Entry

EVENT: TypeAdapter[Event] = TypeAdapter(Event)
ENTRY: TypeAdapter[Entry] = TypeAdapter(Entry)

_COUNTERS = ("version", "seq", "attempt", "pending_wake", "text_from")

# Building a statement costs more than running it, so those of every step are built once.
TASK_ROWS = select(tasks.c.body, *(tasks.c[name] for name in _COUNTERS))
THE_TASK = (tasks.c.agent == bindparam("of"), tasks.c.task == bindparam("key"))
_LOAD = TASK_ROWS.where(*THE_TASK)
_LOAD_TO_CHANGE = _LOAD.with_for_update()  # Streamed text and wake marks are written without the task's lock.
_LOAD_CALLS = select(calls.c.number, calls.c.body).where(
    calls.c.agent == bindparam("of"),
    calls.c.task == bindparam("key"),
    calls.c.number.between(bindparam("first"), bindparam("last")),
)
UPDATE_TASK = update(tasks).where(*THE_TASK)
_ADD_TASK, ADD_EVENTS, _ADD_ENTRIES = insert(tasks), insert(events), insert(entries)
_SAVE_CALLS = text(
    "INSERT INTO harness_calls (agent, task, number, conversation, state, doubt, body) "
    "VALUES (:agent, :task, :number, :conversation, :state, :doubt, :body) "
    "ON CONFLICT (agent, task, number) "
    "DO UPDATE SET state = excluded.state, doubt = excluded.doubt, body = excluded.body"
)
_TALLY = text(
    "INSERT INTO harness_tallies (agent, reporter, state, tasks) VALUES (:agent, :reporter, :state, :change) "
    "ON CONFLICT (agent, reporter, state) DO UPDATE SET tasks = harness_tallies.tasks + excluded.tasks"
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


def lock_name(agent: str, task_id: str) -> str:
    return f"{agent}/{task_id}"


def load(
    connection: Connection, agent: str, task_id: str, *, all_calls: bool, to_change: bool = False
) -> Stored:
    """Without `all_calls`, only those of the last step are loaded."""
    row = connection.execute(_LOAD_TO_CHANGE if to_change else _LOAD, {"of": agent, "key": task_id}).first()
    if row is None:
        raise UnknownTask
    return from_row(connection, row, all_calls=all_calls)


def from_row(connection: Connection, row: Row[*tuple[object, ...]], *, all_calls: bool) -> Stored:
    task = Task.model_validate_json(row.body)
    task.version, task.seq, task.attempt = row.version, row.seq, row.attempt
    task.pending_wake, task.text_from = row.pending_wake, row.text_from
    stored = Stored(task, task.state)
    _load_calls(connection, stored, first=0 if all_calls else task.first_call)
    return stored


def save(connection: Connection, stored: Stored, message_key: str | None = None) -> None:
    task, was, changed = stored.task, stored.state, _changed_calls(stored)
    if any(event.kind == "status" for event in task.new_events):
        _load_calls(connection, stored, first=details.first_shown(task))
        details.add_to_events(task)
    key = {"agent": task.agent, "task": task.id}
    columns = {
        **{name: getattr(task, name) for name in _COUNTERS},
        "state": task.state.value,
        "status_at": micros(task.status.at),
        "busy": task.is_busy,
        "body": task.model_dump_json(),
    }
    if was is None:
        fixed = {"reporter": task.reporter, "context": task.context_id, "conversation": task.conversation.key}
        fixed |= {"batch": task.batch, "created_at": micros(task.created_at)}
        connection.execute(_ADD_TASK, {**key, **fixed, **columns})
    else:
        connection.execute(UPDATE_TASK, {"of": task.agent, "key": task.id, **columns})
    if changed:
        connection.execute(_SAVE_CALLS, [key | row for row in changed])
    if task.new_events:
        connection.execute(ADD_EVENTS, [key | event_row(event, message_key) for event in task.new_events])
    if task.new_entries:
        rows = [
            {**key, "position": position, "kind": entry.kind, "body": ENTRY.dump_json(entry).decode()}
            for position, entry in task.new_entries.items()
        ]
        connection.execute(_ADD_ENTRIES, rows)
    if is_pushed(task):
        idle = (webhooks.c.agent == task.agent, webhooks.c.task == task.id, webhooks.c.due_at.is_(None))
        connection.execute(update(webhooks).where(*idle).values(due_at=micros(time.time())))
    if was != task.state:
        _tally(connection, task, {task.state: 1, **({was: -1} if was else {})})


def erase(connection: Connection, task: Task) -> None:
    for table in (webhooks, events, entries, calls, tasks):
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


def _load_calls(connection: Connection, stored: Stored, first: int) -> None:
    """From `first` up to those that are loaded already."""
    task = stored.task
    if first < (end := min(task.calls, default=task.call_count)):
        where = {"of": task.agent, "key": task.id, "first": first, "last": end - 1}
        for number, body in connection.execute(_LOAD_CALLS, where).all():
            task.calls[number], stored.call_bodies[number] = Call.model_validate_json(body), body


def _changed_calls(stored: Stored) -> list[dict[str, object]]:
    task = stored.task
    return [
        {
            "number": number,
            "conversation": task.conversation.key,
            "state": call.state.value,
            # A repeat that took over a key is listed too, as its success ends the doubt.
            "doubt": call.fingerprint if call.in_doubt or call.key != f"{task.id}.{number}" else None,
            "body": body,
        }
        for number, call in task.calls.items()
        if (body := call.model_dump_json()) != stored.call_bodies.get(number)
    ]


def _tally(connection: Connection, task: Task, changes: dict[State, int]) -> None:
    # Sorted, so that two transactions never take these row locks in opposite orders.
    whose = {"agent": task.agent, "reporter": task.reporter}
    rows = [{**whose, "state": state.value, "change": change} for state, change in sorted(changes.items())]
    connection.execute(_TALLY, rows)
