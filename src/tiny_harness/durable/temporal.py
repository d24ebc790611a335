"""An agent's requests to Temporal: starting and waking workflows, and keeping its schedules."""

from collections.abc import Collection, Generator
from contextlib import contextmanager, suppress
from datetime import datetime, timedelta

from temporalio.api.common.v1 import Payload
from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest
from temporalio.client import (
    Client,
    Schedule,
    ScheduleActionExecutionStartWorkflow,
    ScheduleActionStartWorkflow,
    ScheduleAlreadyRunningError,
    ScheduleDescription,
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
from tiny_harness.telemetry.logs import get_logger

log = get_logger(__name__)

_RPC_TIMEOUT = timedelta(seconds=5)
HEARTBEAT = "heartbeat"
_SHORTEST_BEAT = timedelta(days=1)
"""Workers beat by their own clocks, which stand still while a machine sleeps. This schedule backs them up."""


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

    async def set_schedules(self) -> None:
        """Make Temporal's schedules those of the settings.

        The heartbeat schedule lists the others, since a search of the namespace is slow and may lag. One is
        listed before it is made and until it is deleted, so a crash leaves none behind.
        """
        heartbeat = await self._working(HEARTBEAT)
        listed, wanted = await self._listed(heartbeat), self._wanted()
        for name in listed - wanted.keys():
            await self._delete(name)
        schedule = self._heartbeat(wanted.keys())
        if not (heartbeat and listed == wanted.keys() and _fires_alike(heartbeat.schedule, schedule)):
            await self._put(HEARTBEAT, schedule, heartbeat)
        for name, schedule in wanted.items():
            # An update could discard the firings that Temporal is catching up on.
            if not ((found := await self._working(name)) and _fires_alike(found.schedule, schedule)):
                await self._put(name, schedule, found)

    async def delete_schedules(self) -> list[str]:
        """The names of those that there were: `HEARTBEAT`, and `schedules/<id>`. Raises HarnessError."""
        with _explained("delete the schedules"):
            names = await self._listed(await self._working(HEARTBEAT)) | self._wanted().keys()
            return [name for name in (*sorted(names), HEARTBEAT) if await self._delete(name)]

    async def next_firings(self, schedule_id: str) -> list[datetime]:
        """Empty if Temporal lacks the schedule, or it was paused there. Raises HarnessError."""
        with _explained("describe the schedule"):
            found = await self._describe(_name(schedule_id))
        return [*found.info.next_action_times] if found and not found.schedule.state.paused else []

    def _wanted(self) -> dict[str, Schedule]:
        if not self._settings.schedules:
            return {}
        from tiny_harness.durable.schedules import as_schedule

        entries = {_name(entry.id): entry for entry in self._settings.schedules}
        queue = self._settings.task_queue
        return {name: as_schedule(entry, self._id(name), queue) for name, entry in entries.items()}

    def _heartbeat(self, others: Collection[str]) -> Schedule:
        every = max(timedelta(seconds=self._settings.heartbeat.interval), _SHORTEST_BEAT)
        return Schedule(
            action=ScheduleActionStartWorkflow(
                HeartbeatWorkflow.run,
                id=self._id(HEARTBEAT),
                task_queue=self._settings.task_queue,
                task_timeout=TASK_TIMEOUT,
                memo={"schedules": sorted(others)},
            ),
            spec=ScheduleSpec(intervals=[ScheduleIntervalSpec(every=every)]),
            # Beats that were missed while down are of no use.
            policy=SchedulePolicy(catchup_window=timedelta(seconds=10)),
        )

    async def _listed(self, heartbeat: ScheduleDescription | None) -> set[str]:
        match heartbeat and heartbeat.schedule.action:
            case ScheduleActionStartWorkflow(memo={"schedules": Payload() as names}):
                return set(*await self.client.data_converter.decode([names], [list[str]]))
            case _:
                return set()

    async def _describe(self, name: str) -> ScheduleDescription | None:
        with _if_there():
            return await self.client.get_schedule_handle(self._id(name)).describe(rpc_timeout=_RPC_TIMEOUT)
        return None

    async def _working(self, name: str) -> ScheduleDescription | None:
        """Like `_describe`, but a schedule that is stuck is deleted.

        Temporal goes through every missed firing, and after some hundred thousand it fails for good.
        """
        try:
            return await self._describe(name)
        except RPCError as error:
            if error.status != RPCStatusCode.FAILED_PRECONDITION or "failed state" not in error.message:
                raise
        log.warning("%s is stuck in Temporal, so it is deleted there", name)
        with _if_there():
            await self.client.get_schedule_handle(self._id(name)).delete(rpc_timeout=_RPC_TIMEOUT)
        return None

    async def _put(self, name: str, schedule: Schedule, found: ScheduleDescription | None) -> None:
        try:
            if found:
                schedule.state = found.schedule.state  # An operator may have paused it.
            else:
                with suppress(ScheduleAlreadyRunningError):  # Another process was quicker.
                    await self.client.create_schedule(self._id(name), schedule, rpc_timeout=_RPC_TIMEOUT)
                    return
            handle = self.client.get_schedule_handle(self._id(name))
            await handle.update(lambda _: ScheduleUpdate(schedule), rpc_timeout=_RPC_TIMEOUT)
        except RPCError as error:
            if error.status != RPCStatusCode.INVALID_ARGUMENT:
                raise
            # Such as a time zone that the server lacks. Trying again would only hold up the other schedules.
            log.error("Temporal refused %s: %s. Correct it, and reload.", name, error)

    async def _delete(self, name: str) -> bool:
        if not (found := await self._working(name)):
            return False
        with _if_there():
            await self.client.get_schedule_handle(self._id(name)).delete(rpc_timeout=_RPC_TIMEOUT)
        # A firing that waits for a worker would otherwise run whenever the agent came back.
        for run in found.info.running_actions:
            if isinstance(run, ScheduleActionExecutionStartWorkflow):
                with _if_there():
                    await self.client.get_workflow_handle(run.workflow_id).terminate(rpc_timeout=_RPC_TIMEOUT)
        return True

    def _id(self, name: str) -> str:
        # With the queue in the id, an agent that moves to another queue gets new workflows there.
        return f"{self._settings.agent.id}/{self._settings.task_queue}/{name}"


def _name(schedule_id: str) -> str:
    return f"schedules/{schedule_id}"


def _fires_alike(one: Schedule, other: Schedule) -> bool:
    def rules(schedule: Schedule) -> object:
        spec = schedule.spec
        return (
            [*spec.calendars],
            [each.every for each in spec.intervals],
            spec.time_zone_name,
            schedule.policy,
        )

    return rules(one) == rules(other)


@contextmanager
def _if_there() -> Generator[None]:
    try:
        yield
    except RPCError as error:
        if error.status != RPCStatusCode.NOT_FOUND:
            raise


@contextmanager
def _explained(action: str) -> Generator[None]:
    try:
        yield
    except RPCError as error:
        raise HarnessError(f"Temporal did not {action}: {error}") from None
