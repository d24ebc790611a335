"""Calls become rows of their own, a task gets an owner, and streamed text leaves the task's body.

This works on plain JSON and imports none of our values, so that it means the same when they change.
"""

import json
from collections.abc import Iterator

import sqlalchemy as sa
from alembic import op
from pydantic import BaseModel, ConfigDict, JsonValue

revision = "0002"
down_revision = "0001"

Json = dict[str, JsonValue]

_BATCH = 200
_TASKS = sa.text(
    "SELECT agent, task, conversation, body FROM harness_tasks WHERE (agent, task) > (:agent, :task) "
    f"ORDER BY agent, task LIMIT {_BATCH}"
)
_TEXTS = sa.text(
    "SELECT seq, body FROM harness_events WHERE agent = :agent AND task = :task AND kind = 'text' "
    "ORDER BY seq DESC"
)
_UPDATE_TASKS = sa.text(
    "UPDATE harness_tasks SET body = :body, version = seq, attempt = :attempt, text_from = :text_from, "
    "busy = busy OR :busy WHERE agent = :agent AND task = :task"
)
_ADD_CALLS = sa.text(
    "INSERT INTO harness_calls (agent, task, number, conversation, state, doubt, body) "
    "VALUES (:agent, :task, :number, :conversation, :state, :doubt, :body)"
)
_ADD_RESULTS = sa.text(
    "INSERT INTO harness_entries (agent, task, position, kind, body) "
    "VALUES (:agent, :task, :position, 'result', :body)"
)


class _Call(BaseModel):
    tool_call: Json
    in_flight: str | None = None
    failures: int = 0
    request: Json | None = None
    response: Json | None = None
    result: Json | None = None


class _Usage(BaseModel):
    input_tokens: int = 0
    output_tokens: int = 0


class _SubTask(BaseModel):
    model_config = ConfigDict(extra="allow")
    usage: _Usage


class _Action(BaseModel):
    tool: str
    moment: Json
    sub_task: _SubTask | None = None


class _Task(BaseModel):
    """The fields of a task's first format that change. The others are kept as they are."""

    model_config = ConfigDict(extra="allow")
    id: str
    status: Json
    seq: int
    attempt: int
    draft: str
    transcript_length: int
    requests_shown: list[str]
    uncertain: list[str]
    actions: list[_Action]
    calls: dict[int, _Call]
    stand_ins: dict[int, Json]

    @property
    def first_call(self) -> int:
        return min([*self.calls, *self.stand_ins], default=len(self.actions))


def upgrade() -> None:
    _change_tables()
    connection, last = op.get_bind(), {"agent": "", "task": ""}
    while batch := connection.execute(_TASKS, last).all():
        tasks: list[Json] = []
        calls: list[Json] = []
        results: list[Json] = []
        for row in batch:
            last = {"agent": row.agent, "task": row.task}
            old = _Task.model_validate_json(row.body)
            own = [{**last, "conversation": row.conversation, **call} for call in _calls(old)]
            calls += own
            results += ({**last, **result} for result in _results(old))
            streams = old.draft and old.status["state"] != "COMPLETED"
            tasks.append(
                {
                    **last,
                    "body": _dump(_body(old)),
                    "attempt": old.attempt,
                    "text_from": _text_from(connection, last) if streams else 0,
                    "busy": any(call["state"] not in ("asking", "done") for call in own),
                }
            )
        for statement, rows in [(_UPDATE_TASKS, tasks), (_ADD_CALLS, calls), (_ADD_RESULTS, results)]:
            if rows:
                connection.execute(statement, rows)


def _change_tables() -> None:
    # PostgreSQL keeps these when a backup from before this migration is restored over them.
    op.drop_table("harness_calls", if_exists=True)
    op.drop_table("harness_owners", if_exists=True)
    op.create_table(
        "harness_calls",
        sa.Column("agent", sa.Text, primary_key=True),
        sa.Column("task", sa.Text, primary_key=True),
        sa.Column("number", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("conversation", sa.Text, nullable=False),
        sa.Column("state", sa.Text, nullable=False),
        sa.Column("doubt", sa.Text),
        sa.Column("body", sa.Text, nullable=False),
    )
    doubted = sa.text("doubt IS NOT NULL")
    op.create_index(
        "harness_calls_in_doubt",
        "harness_calls",
        ["agent", "conversation", "doubt"],
        sqlite_where=doubted,
        postgresql_where=doubted,
    )
    op.create_table(
        "harness_owners",
        sa.Column("agent", sa.Text, primary_key=True),
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("seen_at", sa.BigInteger, nullable=False),
    )
    op.drop_index("harness_tasks_untold", "harness_tasks")
    op.execute("ALTER TABLE harness_tasks RENAME COLUMN untold TO pending_wake")
    op.create_index("harness_tasks_to_wake", "harness_tasks", ["agent", "pending_wake"])
    op.add_column("harness_tasks", sa.Column("batch", sa.Text, nullable=False, server_default=""))
    for name in ("version", "attempt", "text_from"):
        op.add_column("harness_tasks", sa.Column(name, sa.Integer, nullable=False, server_default="0"))


def _body(old: _Task) -> Json:
    earlier = [action.sub_task.usage for action in old.actions[: old.first_call] if action.sub_task]
    return {
        **(old.model_extra or {}),
        "id": old.id,
        "status": old.status,
        "is_follow_up": True,
        "has_asked": bool(old.requests_shown),
        "transcript_length": old.transcript_length + len(old.calls),
        "call_count": len(old.actions),
        "first_call": old.first_call,
        "earlier_usage": {
            "input_tokens": sum(usage.input_tokens for usage in earlier),
            "output_tokens": sum(usage.output_tokens for usage in earlier),
        },
    }


def _results(old: _Task) -> Iterator[Json]:
    """A step's results used to reach the transcript only when the last of them was in."""
    for number, call in old.calls.items():
        if call.result:
            yield {"position": old.transcript_length + number - old.first_call, "body": _dump(call.result)}


def _calls(old: _Task) -> Iterator[Json]:
    # The fingerprints of unknown outcomes were listed in the order in which those calls ended.
    unknown = [n for n, action in enumerate(old.actions) if action.moment.get("outcome") == "unknown"]
    unknown.sort(key=lambda number: float(str(old.actions[number].moment["ended_at"])))
    doubts = dict(zip(unknown, old.uncertain, strict=False))
    for number, action in enumerate(old.actions):
        stand_in = dict(old.stand_ins.get(number, {}))
        fingerprint = stand_in.pop("fingerprint", "")
        body: Json = {
            "number": number,
            "position": old.transcript_length + number - old.first_call,
            "tool_call": {"name": action.tool},
            "tool": action.tool,
            "entry": action.moment,
            "state": "withdrawing" if stand_in else "done",
            "key": f"{old.id}.{number}",
            "fingerprint": doubts.get(number, fingerprint),
            "wake_at": 0 if stand_in else None,
            "delegation": stand_in or None,
            "sub_task": action.sub_task and action.sub_task.model_dump(),
        }
        if (call := old.calls.get(number)) and not call.result:
            body |= _open_call(call, has_child=bool(action.sub_task))
        if number == len(old.actions) - 1:  # Which call made which request was not kept.
            waiting = [c.request["request_id"] for c in old.calls.values() if c.request and not c.response]
            body["verdicts"] = {id: "answered" for id in old.requests_shown if id not in waiting}
        doubt = body["fingerprint"] if number in doubts or body.get("interrupted") else None
        yield {"number": number, "state": body["state"], "doubt": doubt, "body": _dump(body)}


def _open_call(call: _Call, *, has_child: bool) -> Json:
    asking = call.request and not call.response
    return {
        **({"fingerprint": call.in_flight} if call.in_flight else {}),
        **call.model_dump(include={"tool_call", "failures", "request", "response"}),
        "state": "asking" if asking else "waiting" if call.in_flight or has_child else "pending",
        "interrupted": bool(call.in_flight),
        "wake_at": None if asking and not has_child else 0,
    }


def _text_from(connection: sa.Connection, task: dict[str, str]) -> int:
    texts = connection.execute(_TEXTS, task).all()
    return next((row.seq for row in texts if not json.loads(row.body)["append"]), 0)


def _dump(value: Json) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))
