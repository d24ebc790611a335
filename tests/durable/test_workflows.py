import base64
from contextlib import suppress

import pytest
from temporalio.service import RPCError

from tests.support.models import calls_then_reports
from tests.support.waiting import eventually
from tests.support.workflows import after_its_first_sweep
from tiny_harness import File, ModelError
from tiny_harness.durable import activities, workflows
from tiny_harness.testing import ScriptedModel, call


async def histories(agent, task):
    """The history of each run of the task's workflow, once the last has ended."""
    client, settings = agent.harness.client, agent.harness.settings
    workflow_id = f"{settings.agent.id}/{settings.task_queue}/{task.id}"
    handle = client.get_workflow_handle(workflow_id)

    async def has_ended():
        with suppress(RPCError):  # A quick task is answered before its workflow has started.
            return await handle.result() is None

    await eventually(has_ended)
    runs, run_id = [], None
    while run_id != "":
        runs.append(await client.get_workflow_handle(workflow_id, run_id=run_id).fetch_history())
        run_id = runs[-1].events[0].workflow_execution_started_event_attributes.continued_execution_run_id
    return runs


def scheduled(history):
    names = (event.activity_task_scheduled_event_attributes.activity_type.name for event in history.events)
    return [name for name in names if name]


def look_up() -> str:
    return "private result " * 40


@pytest.mark.parametrize("model", [ScriptedModel("Hi."), calls_then_reports(call("look_up"))])
async def test_a_quick_task_is_a_workflow_of_one_local_activity(start, model, monkeypatch):
    monkeypatch.setattr(activities, "_GLANCE_SECONDS", 3.5)
    agent = await after_its_first_sweep(await start(model, [look_up]))

    (history,) = await histories(agent, await agent.send("Hello."))

    assert scheduled(history) == []
    assert sum(event.HasField("marker_recorded_event_attributes") for event in history.events) == 1


async def test_a_slow_task_is_watched_by_one_activity_however_many_calls_it_makes(start, monkeypatch):
    monkeypatch.setattr(activities, "_GLANCE_SECONDS", 0)
    agent = await after_its_first_sweep(await start(calls_then_reports(*[call("look_up")] * 3), [look_up]))

    (history,) = await histories(agent, await agent.send("Hello."))

    assert scheduled(history) == ["step"]


async def test_temporal_is_told_nothing_of_a_failure(start):
    model = ScriptedModel(ModelError("private cause", retryable=True, retry_after=0.1), "Hi.")
    agent = await start(model)

    (history,) = await histories(agent, await agent.send("Hello."))

    assert len(model.requests) == 2
    assert not any(b"private" in event.SerializeToString() for event in history.events)


async def test_no_history_holds_a_file(start):
    def copy(photo: File) -> File:
        return File("private-copy.txt", photo.data)

    model = ScriptedModel(call("copy", photo="private.txt"), "Done.")
    agent = await start(model, [copy], agent={"accepts": ["text/plain"]})
    task = await agent.send("Copy it.", files=[File("private.txt", data := b"private bytes")])

    assert [file.data for file in await agent.files(task)] == [data]
    [run] = await histories(agent, task)
    recorded = b"".join(event.SerializeToString() for event in run.events)
    assert b"private" not in recorded and base64.b64encode(data) not in recorded


@pytest.mark.long
async def test_500_steps_finish_and_no_history_holds_any_text(start):
    model = ScriptedModel(*[["private thought", call("look_up")]] * 499, "private answer")
    window = {"model": "m", "base_url": "http://127.0.0.1:1", "context_window_tokens": 2_000_000}
    agent = await start(model, [look_up], budget={"max_steps": 500}, openai=window)

    task = await agent.send("private question " * 45_000)  # Over 200,000 tokens from the first step on.
    runs = await histories(agent, task)

    assert (task.text, len(task.details["tool_calls"])) == ("private answer", 499)
    for run in runs:
        recorded = b"".join(event.SerializeToString() for event in run.events)
        assert b"private" not in recorded
        assert len(recorded) < 500_000


async def test_a_task_continues_as_new_while_its_calls_are_parked(start, monkeypatch):
    monkeypatch.setattr(workflows, "_MAX_HISTORY_EVENTS", 10)
    agent = await start(calls_then_reports(*[call("ask_participant", question="Well?")] * 24))

    task = await agent.send("Go.")
    for _ in range(24):
        task = await agent.send("Fine.", task_id=task.id)

    assert task.text == " | ".join(["Fine."] * 24)
    assert len(await histories(agent, task)) > 1
