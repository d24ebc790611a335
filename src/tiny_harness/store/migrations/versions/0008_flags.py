"""Tasks can be found by their user, by what went wrong and by what they wait for."""

import json
from collections.abc import Iterator

import sqlalchemy as sa
from alembic import op
from pydantic import BaseModel, JsonValue

revision = "0008"
down_revision = "0007"

_TASKS = sa.text(
    "SELECT agent, task, user_id, state, status_at, body FROM harness_tasks "
    "WHERE (agent, task) > (:agent, :task) ORDER BY agent, task LIMIT 100"
)
_CALLS = sa.text("SELECT number, body FROM harness_calls WHERE agent = :agent AND task = :task")
_SAVE_TASK = sa.text("UPDATE harness_tasks SET body = :body WHERE agent = :agent AND task = :task")
_SAVE_CALL = sa.text(
    "UPDATE harness_calls SET body = :body WHERE agent = :agent AND task = :task AND number = :number"
)
_FLAG = sa.text("INSERT INTO harness_flags VALUES (:agent, :task, :flag, :user_id, :state, :status_at)")
_FAILED = ("FAILED", "REJECTED")


class _Entry(BaseModel):
    outcome: str | None = None
    settled: str | None = None
    children: list["_Entry"] = []

    def own(self) -> set[str]:
        return set() if self.settled or self.outcome in (None, "ok") else {self.outcome or ""}

    def below(self) -> set[str]:
        return {each for child in self.children for each in child.own() | child.below()}


def upgrade() -> None:
    # PostgreSQL keeps it when a backup from before this migration is restored over it.
    op.drop_table("harness_flags", if_exists=True)
    op.create_table(
        "harness_flags",
        *(sa.Column(name, sa.Text, primary_key=True) for name in ("agent", "task", "flag")),
        sa.Column("user_id", sa.Text, nullable=False),
        sa.Column("state", sa.Text, nullable=False),
        sa.Column("status_at", sa.BigInteger, nullable=False),
    )
    order = ["state", "status_at", "task"]
    op.create_index("harness_flags_by_change", "harness_flags", ["agent", "flag", *order])
    op.create_index("harness_flags_by_user", "harness_flags", ["agent", "flag", "user_id", *order])
    op.create_index("harness_tasks_by_change", "harness_tasks", ["agent", *order])
    op.create_index("harness_tasks_by_user", "harness_tasks", ["agent", "user_id", *order])
    op.drop_index("harness_tasks_by_age", "harness_tasks")
    op.create_index("harness_audit_by_user", "harness_audit", ["agent", "user_id", "at"])
    op.execute("DELETE FROM harness_tallies WHERE tasks = 0")
    connection, last = op.get_bind(), {"agent": "", "task": ""}
    while batch := connection.execute(_TASKS, last).all():
        for agent, task, user_id, state, status_at, body in batch:
            last = {"agent": agent, "task": task}
            row = {**last, "user_id": user_id, "state": state, "status_at": status_at}
            for flag in {*_flags(connection, last, body), *(["failed"] if state in _FAILED else [])}:
                connection.execute(_FLAG, {**row, "flag": flag})


def _flags(connection: sa.Connection, key: dict[str, str], text: str) -> Iterator[str]:
    """It also writes the troubles into the task and its calls. A child's are read from its timeline."""
    task, troubles, unknown = json.loads(text), set[str](), list[int]()
    for number, body in connection.execute(_CALLS, key).all():
        call = json.loads(body)
        entry, child = _Entry.model_validate(call["entry"]), call.get("sub_task")
        below = entry.below() | ({"failed"} if child and child["state"] in _FAILED else set[str]())
        if child and below:
            child["troubles"] = sorted(below)
            connection.execute(_SAVE_CALL, {**key, "number": number, "body": _dump(call)})
        troubles |= (found := entry.own() | below)
        unknown += [number] if "unknown" in found else []
    if troubles:
        task |= {"troubles": sorted(troubles - {"unknown"}), "unknown_calls": sorted(unknown)}
        connection.execute(_SAVE_TASK, {**key, "body": _dump(task)})
    yield from troubles
    if request := task["status"].get("request"):
        yield request["type"]
    elif waiting := task["status"].get("waiting"):
        yield waiting["reason"]


def _dump(value: JsonValue) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))
