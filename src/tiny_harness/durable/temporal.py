"""An agent's requests to Temporal: starting and waking workflows, and its heartbeat schedule."""

from datetime import timedelta

from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest
from temporalio.client import (
    Client,
    Schedule,
    ScheduleActionStartWorkflow,
    ScheduleAlreadyRunningError,
    ScheduleIntervalSpec,
    SchedulePolicy,
    ScheduleSpec,
    ScheduleUpdate,
)
from temporalio.common import WorkflowIDConflictPolicy
from temporalio.service import RPCError, RPCStatusCode

from tiny_harness.config import Settings
from tiny_harness.durable.workflows import TASK_TIMEOUT, HeartbeatWorkflow, TaskWorkflow
from tiny_harness.errors import HarnessError

_RPC_TIMEOUT = timedelta(seconds=5)


class Temporal:
    """Unless a method says otherwise, it raises RPCError."""

    def __init__(self, client: Client, settings: Settings) -> None:
        self.client = client
        self._settings = settings

    async def start_workflow(self, task_id: str, *, wake: bool) -> None:
        """Start the task's workflow if it has none. With `wake`, also tell it that the store has news."""
        await self.client.start_workflow(
            TaskWorkflow.run,
            args=[task_id, True],
            id=self._id(task_id),
            task_queue=self._settings.task_queue,
            id_conflict_policy=WorkflowIDConflictPolicy.USE_EXISTING,
            task_timeout=TASK_TIMEOUT,
            start_signal="wake" if wake else None,
            request_eager_start=not wake,
            rpc_timeout=_RPC_TIMEOUT,
        )

    async def namespace_id(self) -> str:
        request = DescribeNamespaceRequest(namespace=self.client.namespace)
        response = await self.client.workflow_service.describe_namespace(request, timeout=_RPC_TIMEOUT)
        return response.namespace_info.id

    async def is_reachable(self) -> bool:
        """Raises nothing."""
        try:
            await self.namespace_id()
        except RPCError:
            return False
        return True

    async def set_heartbeat(self) -> None:
        schedule_id, every = self._id("heartbeat"), timedelta(seconds=self._settings.heartbeat.interval)
        schedule = Schedule(
            action=ScheduleActionStartWorkflow(
                HeartbeatWorkflow.run,
                id=schedule_id,
                task_queue=self._settings.task_queue,
                task_timeout=TASK_TIMEOUT,
            ),
            spec=ScheduleSpec(intervals=[ScheduleIntervalSpec(every=every)]),
            # Beats that were missed while down are of no use.
            policy=SchedulePolicy(catchup_window=timedelta(seconds=10)),
        )
        try:
            await self.client.create_schedule(schedule_id, schedule, rpc_timeout=_RPC_TIMEOUT)
        except ScheduleAlreadyRunningError:
            handle = self.client.get_schedule_handle(schedule_id)
            await handle.update(lambda _: ScheduleUpdate(schedule), rpc_timeout=_RPC_TIMEOUT)

    async def delete_heartbeat(self) -> bool:
        """Whether there was a schedule to delete. Raises HarnessError."""
        try:
            await self.client.get_schedule_handle(self._id("heartbeat")).delete(rpc_timeout=_RPC_TIMEOUT)
        except RPCError as error:
            if error.status != RPCStatusCode.NOT_FOUND:
                raise HarnessError(f"Temporal did not delete the schedule: {error}") from None
            return False
        return True

    def _id(self, name: str) -> str:
        # With the queue in the id, an agent that moves to another queue gets new workflows there.
        return f"{self._settings.agent.id}/{self._settings.task_queue}/{name}"
