"""Reading across the tasks of one conversation: what was said, and what may have been done unseen."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from sqlalchemy import Connection, bindparam, func, or_, select

from tiny_harness.store.database import Database
from tiny_harness.store.rows import ENTRY
from tiny_harness.store.tables import calls, entries, micros, tasks
from tiny_harness.task.calls import Call
from tiny_harness.task.states import CallState, State
from tiny_harness.task.task import ANONYMOUS, Task
from tiny_harness.task.transcript import Entry, Summary, ToolResult

_IN_CONTEXT = (
    tasks.c.agent == bindparam("of"),
    tasks.c.reporter == bindparam("by"),
    tasks.c.context == bindparam("within"),
)
# An agent may use one context id for two users. Tasks from before it was trusted have its own id as the user.
_OF_USER = or_(tasks.c.user_id == bindparam("user"), tasks.c.user_id == tasks.c.reporter)
_LATEST = select(tasks.c.body).where(*_IN_CONTEXT, _OF_USER).order_by(tasks.c.created_at.desc()).limit(1)
_EARLIER = (
    select(tasks.c.task, tasks.c.state, tasks.c.batch)
    .where(*_IN_CONTEXT, _OF_USER)
    .where(tasks.c.conversation == bindparam("key"), tasks.c.created_at < bindparam("before"))
    .order_by(tasks.c.created_at.desc())
)
_BODY = select(tasks.c.body).where(tasks.c.agent == bindparam("of"), tasks.c.task == bindparam("key"))
_OF_TASK = (entries.c.agent == bindparam("of"), entries.c.task == bindparam("key"))
_ENTRIES = select(entries.c.position, entries.c.body).where(*_OF_TASK).order_by(entries.c.position)
_LAST_SUMMARY = select(func.max(entries.c.position)).where(*_OF_TASK, entries.c.kind == "summary")
_FROM_SUMMARY = _ENTRIES.where(
    entries.c.position >= func.coalesce(_LAST_SUMMARY.correlate(None).scalar_subquery(), 0)
)
_FROM_POSITION = _ENTRIES.where(entries.c.position >= bindparam("start"), entries.c.kind != "summary")
_DOUBTED = select(calls.c.task, calls.c.body).where(
    calls.c.agent == bindparam("of"),
    calls.c.conversation == bindparam("key"),
    calls.c.doubt.in_(bindparam("fingerprints", expanding=True)),
)
_SETTLED = (
    select(calls.c.task, calls.c.body)
    .where(calls.c.agent == bindparam("of"), calls.c.conversation == bindparam("key"))
    .where(calls.c.doubt.is_not(None), calls.c.state == CallState.SETTLED.value)
    .order_by(calls.c.task, calls.c.number)
)


@dataclass(frozen=True)
class TaskTurn:
    """One task's part of a conversation."""

    task_id: str
    state: State
    entries: dict[int, Entry]
    """By position, in order. A call that has no result yet leaves a gap."""
    start: int = 0
    goal: str = ""
    """Given for the rest of a turn whose beginning a summary covers."""
    hidden: bool = False
    """It was delegated together with the task that reads, so its entries are not read."""


class Conversations:
    def __init__(self, database: Database, agent: str) -> None:
        self._read = database.read
        self._agent = agent

    def join(self, connection: Connection, task: Task) -> None:
        """Make a new task go on from the last one in its context, if there is one."""
        where = self._context_of(task)
        if task.conversation.key == task.context_id or (body := connection.scalar(_LATEST, where)) is None:
            return
        latest = Task.model_validate_json(body)
        # An anonymous caller may go on only in a context whose id we made, which nobody can guess.
        if task.reporter != ANONYMOUS or latest.conversation.key == task.context_id:
            latest.conversation.has_files |= task.conversation.has_files
            task.conversation, task.is_follow_up = latest.conversation, True

    async def latest(self, reporter: str, context_id: str) -> str | None:
        """The id of the task that a new one of theirs in this context would go on from."""
        where = {"of": self._agent, "by": reporter, "user": reporter, "within": context_id}
        if (body := await self._read(lambda connection: connection.scalar(_LATEST, where))) is None:
            return None
        task = Task.model_validate_json(body)
        return task.id if reporter != ANONYMOUS or task.conversation.key == context_id else None

    async def turns(self, task: Task) -> list[TaskTurn]:
        """Up to and including this task's: what the newest summary left out, then from that summary on."""

        def turns(connection: Connection) -> list[TaskTurn]:
            found = [*self._newest_first(connection, task)][::-1]
            if task.has_doubts:
                for row in connection.execute(
                    _SETTLED, {"of": self._agent, "key": task.conversation.key}
                ).all():
                    _bring_up_to_date(found, row.task, Call.model_validate_json(row.body))
            return found

        return await self._read(turns)

    async def turns_before(self, task: Task) -> list[TaskTurn]:
        """What the task began with, even if a summary of its own has since taken the place of that."""
        return (await self.turns(task.model_copy(update={"id": ""})))[:-1]

    async def transcript(self, task_id: str) -> list[Entry]:
        return [*(await self.placed_transcript(task_id)).values()]

    async def placed_transcript(self, task_id: str) -> dict[int, Entry]:
        rows = await self._read(lambda db: db.execute(_ENTRIES, {"of": self._agent, "key": task_id}).all())
        return {row.position: ENTRY.validate_json(row.body) for row in rows}

    async def entries(self, task_id: str, start: int) -> dict[int, Entry]:
        """By position, from that one on, without summaries."""
        where = {"of": self._agent, "key": task_id, "start": start}
        rows = await self._read(lambda connection: connection.execute(_FROM_POSITION, where).all())
        return {row.position: ENTRY.validate_json(row.body) for row in rows}

    async def same_calls(self, task: Task, fingerprints: set[str]) -> list[Call]:
        """Such calls that are in doubt, and their repeats. Those that this task still has open are not."""
        where = {"of": self._agent, "key": task.conversation.key, "fingerprints": [*fingerprints]}
        rows = await self._read(lambda connection: connection.execute(_DOUBTED, where).all())
        found = [(row.task, Call.model_validate_json(row.body)) for row in rows]
        return [call for task_id, call in found if not (task_id == task.id and call.is_open)]

    def _context_of(self, task: Task) -> dict[str, str]:
        return {"of": self._agent, "by": task.reporter, "user": task.user_id, "within": task.context_id}

    def _newest_first(self, connection: Connection, task: Task) -> Iterator[TaskTurn]:
        where = self._context_of(task) | {"key": task.conversation.key, "before": micros(task.created_at)}
        earlier = connection.execute(_EARLIER, where).all() if task.is_follow_up else ()
        for task_id, state, batch in [(task.id, task.state, ""), *earlier]:
            if batch and batch == task.batch:
                yield TaskTurn(task_id, State(state), {}, hidden=True)
                continue
            rows = connection.execute(_FROM_SUMMARY, {"of": self._agent, "key": task_id}).all()
            turn = TaskTurn(
                task_id, State(state), {row.position: ENTRY.validate_json(row.body) for row in rows}
            )
            yield turn
            if isinstance(summary := next(iter(turn.entries.values()), None), Summary):
                for other, start in reversed(summary.left_out.items()):
                    yield from self._rest_of(connection, other, start, task.batch)
                return

    def _rest_of(self, connection: Connection, task_id: str, start: int, batch: str) -> Iterator[TaskTurn]:
        where = {"of": self._agent, "key": task_id}
        if body := connection.scalar(_BODY, where):  # It may have been deleted since.
            task = Task.model_validate_json(body)
            if batch and batch == task.batch:
                yield TaskTurn(task_id, task.state, {}, start, hidden=True)
                return
            rows = connection.execute(_FROM_POSITION, {**where, "start": start}).all()
            rest = {row.position: ENTRY.validate_json(row.body) for row in rows}
            yield TaskTurn(task_id, task.state, rest, start, task.goal if start else "")


def _bring_up_to_date(turns: list[TaskTurn], task_id: str, call: Call) -> None:
    """The transcript keeps the first outcome. The model reads the settled one, there or after the summary."""
    verdict = "did take effect" if call.entry.settled == "ok" else "did not take effect"
    found = f"was unknown at first, but it {verdict}.\n{call.late_result or ''}".strip()
    edit = "" if call.edited is None else f", as an approver changed it to {call.arguments},"
    for turn in turns:
        if turn.task_id == task_id and isinstance(result := turn.entries.get(call.position), ToolResult):
            text, outcome = f"The outcome of this call{edit} {found}", call.entry.settled
            turn.entries[call.position] = replace(result, text=text, outcome=outcome)
            return
    for turn in turns:
        for position, entry in turn.entries.items():
            if isinstance(entry, Summary):
                update = f"[Update] The outcome of the call {call.tool_call.name}({call.arguments}) {found}"
                turn.entries[position] = replace(entry, text=f"{entry.text}\n\n{update}")
