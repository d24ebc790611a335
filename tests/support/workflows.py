"""What Temporal knows of an agent's tasks."""

from contextlib import suppress

from temporalio.service import RPCError

from tests.support.waiting import eventually
from tiny_harness.runner.runner import BRIEF_SECONDS

TIMER_SECONDS = BRIEF_SECONDS + 0.1
"""About the shortest wait that a runner leaves to a timer in Temporal."""


async def after_its_first_sweep(agent):
    """A start wakes every busy task once. A task that is sent after that gets no such wake."""
    settings = agent.harness.settings
    schedule = agent.harness.client.get_schedule_handle(
        f"{settings.agent.id}/{settings.task_queue}/heartbeat"
    )

    async def is_set():
        with suppress(RPCError):
            return await schedule.describe()

    await eventually(is_set)
    return agent


async def waits_on_a_timer(agent, task_id):
    """The task's workflow, once nothing but its timer will bring the task back."""
    harness = (await after_its_first_sweep(agent)).harness
    settings = harness.settings
    workflow = harness.client.get_workflow_handle(f"{settings.agent.id}/{settings.task_queue}/{task_id}")

    async def is_set():
        with suppress(RPCError):
            return (await workflow.fetch_history()).events[-1].HasField("timer_started_event_attributes")

    await eventually(is_set)
    return workflow
