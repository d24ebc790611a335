"""What a task tells its caller beside its status: the goal, plan, usage and calls."""

from pydantic import TypeAdapter

from tiny_harness.task.delegation import SubTask
from tiny_harness.task.events import StatusChanged
from tiny_harness.task.model_calls import ModelCall
from tiny_harness.task.task import Task
from tiny_harness.task.timeline import TimelineEntry
from tiny_harness.task.transcript import JsonObject, Usage
from tiny_harness.task.troubles import troubles_of

TASK_KEY = "tiny-harness/task"
TIMELINE_KEY = "tiny-harness/timeline"
MODEL_CALLS_KEY = "tiny-harness/model-calls"
TIMELINE = TypeAdapter(list[TimelineEntry])
_RECENT_CALLS = 25
"""Repeating every call in every event would make a long task's log quadratic."""


def details(task: Task) -> JsonObject:
    return {**_of_calls(task, 0), MODEL_CALLS_KEY: [_describe_model_call(call) for call in task.model_calls]}


def _of_calls(task: Task, first_call: int) -> JsonObject:
    calls = [task.calls[number] for number in range(first_call, task.call_count)]
    reporters: list[JsonObject] = [{"id": task.reporter, "role": "reporter"}] if task.reporter else []
    troubles: JsonObject = {"outcomes": [*found]} if (found := troubles_of(task)) else {}
    return {
        TASK_KEY: {
            "goal": task.goal,
            "participants": [*reporters, {"id": task.agent, "role": "assignee"}],
            "sub_tasks": [_describe(call.sub_task) for call in calls if call.sub_task],
            "plan": {"steps": [*task.plan]},
            "tool_calls": [{"name": c.tool, "outcome": c.entry.outcome} for c in calls if c.entry.outcome],
            "usage": describe_usage(task.usage),
            "own_usage": describe_usage(task.own_usage),
            **troubles,
        },
        TIMELINE_KEY: TIMELINE.dump_python([call.entry for call in calls], exclude_none=True),
    }


def describe_usage(usage: Usage) -> JsonObject:
    rare: JsonObject = {
        "cache_write_tokens": usage.cache_write_tokens,
        "known_cost_usd": usage.known_cost_usd,
    }
    return {
        "input_tokens": usage.input_tokens,
        "output_tokens": usage.output_tokens,
        "cached_input_tokens": usage.cached_input_tokens,
        "cost_usd": usage.cost_usd,
        **{key: value for key, value in rare.items() if value},
    }


def without_details(metadata: JsonObject) -> JsonObject:
    """Only what the caller knows anyway."""
    known = metadata.get(TASK_KEY)
    return (
        {TASK_KEY: {key: known[key] for key in ("goal", "participants")}} if isinstance(known, dict) else {}
    )


def first_shown(task: Task) -> int:
    """The first call that a status event lists."""
    return 0 if task.state.settled else max(0, task.call_count - _RECENT_CALLS)


def add_to_events(task: Task) -> None:
    """Give the new status events the details, as they stand at the commit."""
    found = details(task) if task.state.settled else _of_calls(task, first_shown(task))
    for event in task.new_events:
        if isinstance(event, StatusChanged):
            event.metadata.update(found)


def _describe(sub_task: SubTask) -> JsonObject:
    return {
        "task_id": sub_task.task_id,
        "agent": {"kind": "agent", "id": sub_task.peer},
        "state": sub_task.state,
    }


def _describe_model_call(call: ModelCall) -> JsonObject:
    return {
        "step": call.step,
        "purpose": call.purpose,
        "provider": call.source.provider,
        "model": call.source.model,
        "instructions": call.source.instructions,
        "usage": describe_usage(call.usage),
        "started_at": call.started_at,
        "ended_at": call.ended_at,
    }
