"""What Temporal Cloud would bill, counted in the workflow histories of the embedded server."""

from collections import Counter
from contextlib import AsyncExitStack
from datetime import UTC, datetime

import anyio
from temporalio.api.enums.v1 import EventType

from tests.benchmarks import table
from tests.support.models import last_results
from tests.support.schedules import fire, once_made
from tests.support.waiting import eventually, reaches
from tiny_harness.concurrency import racing
from tiny_harness.testing import ScriptedModel, call, running_agent

MODEL_SECONDS = (0, 3)
TOOL_SECONDS = 60
BILLED = {
    EventType.EVENT_TYPE_WORKFLOW_EXECUTION_STARTED: "start",
    EventType.EVENT_TYPE_WORKFLOW_EXECUTION_SIGNALED: "signal",
    EventType.EVENT_TYPE_MARKER_RECORDED: "local activity",
    EventType.EVENT_TYPE_ACTIVITY_TASK_SCHEDULED: "activity",
    EventType.EVENT_TYPE_TIMER_STARTED: "timer",
}
SETTINGS = {
    "agents": [{"id": "peer"}],
    "tools": {"approval": [{"tool": "pay", "by": ["olga"], "expires": "48h"}]},
    "schedules": [{"id": "yearly", "cron": "0 2 1 1 *", "message": "hello"}],
}


def look_up() -> str:
    return "found"


def pay() -> str:
    return "paid"


async def export() -> str:
    await anyio.sleep(TOOL_SECONDS)
    return "done"


def model(seconds):
    """Calls the tool that the message names, if any, and then answers."""

    async def turn(request):
        await anyio.sleep(seconds)
        if last_results(request) or (name := request.messages[-1].text) == "hello":
            return "Done."
        return call(name, request="hello") if name == "ask_peer" else call(name)

    return ScriptedModel(turn)


def billed(history):
    kinds = [BILLED.get(event.event_type) for event in history.events]
    actions = Counter(filter(None, kinds))
    if kinds[:2] == ["start", "signal"]:  # A signal-with-start is one action.
        actions["start"] -= 1
    actions["local activity"] = len(  # Those of one workflow task are one action.
        {
            event.marker_recorded_event_attributes.workflow_task_completed_event_id
            for event in history.events
            if event.event_type == EventType.EVENT_TYPE_MARKER_RECORDED
        }
    )
    attempts = (event.activity_task_started_event_attributes.attempt for event in history.events)
    actions["retry"] = sum(attempt - 1 for attempt in attempts if attempt)
    if history.events[0].workflow_execution_started_event_attributes.workflow_type.name != "Task":
        actions["schedule"] = 2
    return actions


async def count(client, job, kinds):
    """The actions of the workflows that `job` starts. A history has no heartbeats, so they are watched."""
    query, heartbeats = f"StartTime >= '{datetime.now(UTC).isoformat()}' AND WorkflowType IN {kinds}", set()

    async def workflows():
        return [client.get_workflow_handle(each.id) async for each in client.list_workflows(query)]

    async def watch():
        while True:
            for workflow in await workflows():
                for activity in (await workflow.describe()).raw_description.pending_activities:
                    if activity.HasField("last_heartbeat_time"):
                        heartbeats.add((workflow.id, activity.last_heartbeat_time.ToNanoseconds()))
            await anyio.sleep(0.1)

    async with racing(watch):
        await job()
        await anyio.sleep(2)  # Until Temporal lists them all.
        for workflow in await workflows():
            await workflow.result()
    histories = [await workflow.fetch_history() for workflow in await workflows()]
    return +sum(map(billed, histories), Counter(heartbeat=len(heartbeats)))


async def count_all(folder, seconds):
    def start(name, **more):
        settings = {"agent": {"id": name}, "state_dir": folder, **more}
        return running_agent(model(seconds), settings, tools=[look_up, pay, export] if more else [])

    async with AsyncExitStack() as stack:
        await stack.enter_async_context(start("peer"))
        agent = await stack.enter_async_context(start("desk", **SETTINGS))
        client, prefix = agent.harness.client, f"desk/{agent.harness.settings.task_queue}"
        await once_made(client, f"{prefix}/schedules/yearly")

        async def send(text):
            await reaches(agent, (await agent.send(text)).id, "COMPLETED")

        async def approve_later():
            task = await agent.send("pay", wait=False)
            [request] = await eventually(lambda: agent.approvals(participant="olga"))
            await anyio.sleep(10)
            await agent.decide(request["id"], True, participant="olga")
            await reaches(agent, task.id, "COMPLETED")

        midnight, new_year = datetime(2040, 1, 1, tzinfo=UTC), datetime(2040, 1, 1, 2, tzinfo=UTC)
        for name, job in {
            "A plain reply": lambda: send("hello"),
            "A reply with a tool": lambda: send("look_up"),
            "A delegation": lambda: send("ask_peer"),
            "An approval that waits": approve_later,
            f"A tool that runs for {TOOL_SECONDS} s": lambda: send("export"),
            "A schedule's firing": lambda: fire(client, f"{prefix}/schedules/yearly", new_year),
            "An idle agent's day": lambda: fire(client, f"{prefix}/heartbeat", midnight),
        }.items():
            # An agent's own daily beat may come during another job.
            kinds = "('Heartbeat')" if "idle" in name else "('Task', 'Firing')"
            actions = await count(client, job, kinds)
            table.figure(f"{name}, with model calls of {seconds} s", actions.total(), "actions")
            table.note(", ".join(f"{kind} {number}" for kind, number in actions.items()))


async def actions(folder, model_url):
    for seconds in MODEL_SECONDS:
        await count_all(folder / str(seconds), seconds)
