"""Has the real Temporal server fire a schedule for a chosen time, so that no test waits for the clock."""

from contextlib import suppress
from datetime import UTC, timedelta

from temporalio.api.workflowservice.v1 import ListScheduleMatchingTimesRequest
from temporalio.client import ScheduleBackfill
from temporalio.service import RPCError, RPCStatusCode

from tests.support.waiting import eventually

SECOND = timedelta(seconds=1)


async def described(client, schedule_id):
    """None if there is no such schedule."""
    try:
        return await client.get_schedule_handle(schedule_id).describe()
    except RPCError as error:
        if error.status != RPCStatusCode.NOT_FOUND:
            raise


async def once_made(client, schedule_id):
    async def is_there():
        with suppress(RPCError):  # A server that has just started may not answer for it yet.
            return await described(client, schedule_id)

    await eventually(is_there)
    return client.get_schedule_handle(schedule_id)


async def firing_times(client, schedule_id, start, end):
    request = ListScheduleMatchingTimesRequest(
        namespace=client.namespace, schedule_id=schedule_id, start_time=start, end_time=end
    )
    response = await client.workflow_service.list_schedule_matching_times(request)
    return [time.ToDatetime(UTC) for time in response.start_time]


async def begin_firing(client, schedule_id, start, end=None):
    """Fire for one time, or for all of a period. Returns the workflow that Temporal starts."""
    schedule = await once_made(client, schedule_id)
    before = (await schedule.describe()).info.num_actions
    await schedule.backfill(ScheduleBackfill(start - SECOND, (end or start) + SECOND))

    async def started():
        info = (await schedule.describe()).info
        return info.num_actions > before and info.recent_actions[-1].action

    action = await eventually(started)
    return client.get_workflow_handle(action.workflow_id, run_id=action.first_execution_run_id)


async def fire(client, schedule_id, start, end=None):
    """Returns the firing's workflow once it has ended."""
    workflow = await begin_firing(client, schedule_id, start, end)
    await workflow.result()
    return workflow
