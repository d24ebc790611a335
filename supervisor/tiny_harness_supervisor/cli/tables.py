"""Lists as plain tables. People and models wrote the cells, so none is trusted with the terminal."""

import sys
from collections.abc import Mapping, Sequence

from tiny_harness.operations.find import ListedTask, TaskPage
from tiny_harness.operations.show import ShownCall
from tiny_harness_supervisor.cli.terminal import one_line

_TASK_COLUMNS = {
    "id": "ID",
    "state": "STATE",
    "participant": "PARTICIPANT",
    "updated_at": "UPDATED",
    "agent": "AGENT",
    "user": "USER",
    "flags": "FLAGS",
    "goal": "GOAL",
}
_WIDE_ONLY = ("agent", "user", "flags")
_SCHEDULE_COLUMNS = {
    "id": "ID",
    "cron": "CRON",
    "next_run": "NEXT RUN",
    "last_run": "LAST RUN",
    "last_state": "STATE",
    "last_task": "TASK",
    "agent": "AGENT",
}
_CALL_COLUMNS = {
    "number": "CALL",
    "tool": "TOOL",
    "state": "STATE",
    "outcome": "OUTCOME",
    "settled": "SETTLED",
    "key": "IDEMPOTENCY KEY",
}
_WIDEST_CELL = 63


def print_task_table(page: TaskPage, *, is_wide: bool) -> None:
    """Scripts may read the narrow one, so its columns stay as they are."""
    columns = {key: title for key, title in _TASK_COLUMNS.items() if is_wide or key not in _WIDE_ONLY}
    rows = [task.model_dump() | {"flags": _flags(task)} for task in page.tasks]
    _print_table(columns, rows, if_empty="No tasks.")
    if page.next:
        print("There are more. Raise --limit to see them.", file=sys.stderr)


def print_schedule_table(schedules: Sequence[Mapping[str, object]]) -> None:
    _print_table(_SCHEDULE_COLUMNS, schedules, if_empty="No schedules.")


def print_call_table(calls: Sequence[ShownCall]) -> None:
    _print_table(_CALL_COLUMNS, [dict(call) for call in calls], if_empty="")


def _flags(task: ListedTask) -> str:
    waiting = [f"waits:{task.waiting}"] if task.waiting else []
    return ",".join([*waiting, *task.outcomes, *(["retried"] if task.retried_as else [])])


def _print_table(columns: dict[str, str], items: Sequence[Mapping[str, object]], if_empty: str) -> None:
    if not items:
        print(if_empty, file=sys.stderr)
        return
    rows = [list(columns.values()), *([_cell(item[key]) for key in columns] for item in items)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def _cell(value: object) -> str:
    line = one_line("-" if value in (None, "") else str(value))
    return line if len(line) <= _WIDEST_CELL else f"{line[: _WIDEST_CELL - 3]}..."
