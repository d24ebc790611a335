"""Tasks and schedules as plain text. People and models wrote it, so none is trusted with the terminal."""

import sys
from collections.abc import Iterator, Sequence
from textwrap import indent

from pydantic import JsonValue, TypeAdapter

from tiny_harness.task.audit import AuditEntry
from tiny_harness.task.transcript import Entry, JsonObject, Reply, Summary, ToolResult, UserMessage
from tiny_harness_supervisor.cli.approval_views import print_audit_entry
from tiny_harness_supervisor.cli.terminal import printable

_COLUMNS = {
    "id": "ID",
    "state": "STATE",
    "participant": "PARTICIPANT",
    "updated_at": "UPDATED",
    "goal": "GOAL",
}
_SCHEDULE_COLUMNS = {
    "id": "ID",
    "cron": "CRON",
    "next_run": "NEXT RUN",
    "last_run": "LAST RUN",
    "last_state": "STATE",
    "last_task": "TASK",
}
_CALL_COLUMNS = {
    "number": "CALL",
    "tool": "TOOL",
    "state": "STATE",
    "outcome": "OUTCOME",
    "settled": "SETTLED",
    "key": "IDEMPOTENCY KEY",
}
_WIDEST_CELL = 60


def print_task_table(tasks: Sequence[JsonObject]) -> None:
    _print_table(_COLUMNS, tasks, if_empty="No tasks.")


def print_schedule_table(schedules: Sequence[JsonObject]) -> None:
    _print_table(_SCHEDULE_COLUMNS, schedules, if_empty="No schedules.")


def _print_table(columns: dict[str, str], items: Sequence[JsonObject], if_empty: str) -> None:
    if not items:
        print(if_empty, file=sys.stderr)
        return
    rows = [list(columns.values()), *([_cell(item[key]) for key in columns] for item in items)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def print_task(shown: JsonObject) -> None:
    task = shown["task"]
    details = _at(task, "metadata", "tiny-harness/task")
    fields = {
        "Task": _at(task, "id"),
        "Context": _at(task, "contextId"),
        "State": str(_at(task, "status", "state")).removeprefix("TASK_STATE_"),
        "Updated": _at(task, "status", "timestamp"),
        "Reporter": _at(details, "participants", 0, "id"),
        "User": _at(shown, "user", "id"),
        "Status": _at(task, "status", "message", "parts", 0, "text"),
    }
    for name, value in fields.items():
        print(f"{name:9} {_line(value)}")
    if calls := TypeAdapter(list[JsonObject]).validate_python(shown["calls"]):
        print()
        _print_table(_CALL_COLUMNS, calls, if_empty="")
    for entry in TypeAdapter(list[Entry]).validate_python(shown["transcript"]):
        for heading, text in _passages(entry):
            # Indented, so that a line of the text cannot pass for a heading.
            print(f"\n{_line(heading)}\n{indent(printable(text), '    ')}")
    for entry in TypeAdapter(list[AuditEntry]).validate_python(shown["audit"]):
        print_audit_entry(entry)


def _passages(entry: Entry) -> Iterator[tuple[str, str]]:
    match entry:
        case UserMessage():
            yield "participant", entry.text
        case Reply():
            if entry.text:
                yield "agent", entry.text
            yield from ((f"call {call.name}", call.arguments) for call in entry.calls)
        case ToolResult():
            yield f"result of {entry.name}: {entry.outcome}", entry.text
        case Summary():
            yield "summary", entry.text


def _at(value: JsonValue, *path: str | int) -> JsonValue:
    for step in path:
        if isinstance(value, dict) and isinstance(step, str):
            value = value.get(step)
        else:
            value = value[step] if isinstance(value, list) and isinstance(step, int) and value else None
    return value


def _line(value: JsonValue) -> str:
    return " ".join(printable("-" if value in (None, "") else str(value)).split())


def _cell(value: JsonValue) -> str:
    line = _line(value)
    return line if len(line) <= _WIDEST_CELL else f"{line[: _WIDEST_CELL - 3]}..."
