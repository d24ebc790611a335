"""The model shows its plan."""

from tiny_harness.calls.context import Done
from tiny_harness.task.task import Task
from tiny_harness.task.transcript import JsonObject


def update_plan(arguments: JsonObject) -> Done:
    steps = arguments["steps"] if isinstance(arguments["steps"], list) else []

    def set_plan(task: Task) -> None:
        task.plan = [
            {"name": step["name"], "state": step["state"]} for step in steps if isinstance(step, dict)
        ]

    return Done("ok", "The plan is updated.", also=set_plan)
