"""The workflows. They hold ids and timers only: a task's watches its runner, and brings one back when due.

So any run can be replaced by a fresh one, at any time, with nothing lost: that is how a long task continues
as new and how tasks survive the loss of Temporal's database. Recorded histories replay against this file.
"""

import asyncio
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import TypeVar

from temporalio import workflow
from temporalio.common import RetryPolicy, SearchAttributeKey

HEARTBEAT_TIMEOUT = timedelta(seconds=10)
"""How long after a crash another process looks at the task."""
TASK_TIMEOUT = timedelta(seconds=5)
_LONGEST_ACTIVITY = timedelta(days=1)
_MAX_HISTORY_EVENTS = 1000
_SCHEDULED_TIME = SearchAttributeKey.for_datetime("TemporalScheduledStartTime")

# Unlimited, because a stop, a crash or a locked store is not the task's failure. Real failures are counted
# in the store.
_UNTIL_DONE = RetryPolicy(initial_interval=timedelta(seconds=0.5), maximum_interval=timedelta(seconds=3))


@dataclass(frozen=True)
class StepReport:
    ended: bool
    calls: list[int]
    """Always empty now. Release 0.1 ran each call as an activity, and its histories list them here."""
    waits: bool = False
    wait_seconds: float | None = None
    """If it waits: come back after this long, or with None only when woken."""


@dataclass(frozen=True)
class CallReport:
    done: bool
    wait_seconds: float | None = None
    """If not done: come back after this long, or with None only when woken."""


Report = TypeVar("Report", StepReport, CallReport)


@workflow.defn(name="Task")
class TaskWorkflow:
    def __init__(self) -> None:
        self._wakes = 0
        self._running = 0

    @workflow.signal
    def wake(self) -> None:
        """The store has news for this task."""
        self._wakes += 1

    @workflow.run
    async def run(self, task_id: str, glances: bool = False) -> None:
        """`glances` is off only in a run that release 0.1 began."""
        while True:
            seen = self._wakes
            step = await _glance(task_id) if glances else None
            if not (step and (step.ended or step.waits)):
                step = await _activity("step", StepReport, task_id)
            # After a wake the report may be out of date: the store may have been restored from a backup.
            if step.ended and not step.calls and self._wakes == seen:
                return
            if step.waits and step.wait_seconds != 0:
                with suppress(TimeoutError):
                    await workflow.wait_condition(
                        lambda seen=seen: self._wakes != seen, timeout=step.wait_seconds
                    )
            await asyncio.gather(*(self._see_through(task_id, number) for number in step.calls))
            if _history_is_long():
                workflow.continue_as_new(args=[task_id, True])

    async def _see_through(self, task_id: str, number: int) -> None:
        """For histories of release 0.1: until the call is done, or the run is about to continue as new."""
        while True:
            seen = self._wakes
            self._running += 1
            call = await _activity("call", CallReport, task_id, number)
            self._running -= 1
            if call.done:
                return
            if call.wait_seconds != 0 and not _history_is_long():
                with suppress(TimeoutError):
                    await workflow.wait_condition(
                        lambda seen=seen: self._wakes != seen or _history_is_long(), timeout=call.wait_seconds
                    )
            if _history_is_long():
                # The run cannot end under a running call. Until then, a reply must still be served.
                await workflow.wait_condition(lambda seen=seen: self._wakes != seen or not self._running)
                if not self._running:
                    return


@workflow.defn(name="Heartbeat")
class HeartbeatWorkflow:
    @workflow.run
    async def run(self) -> None:
        await workflow.execute_activity(
            "heartbeat",
            start_to_close_timeout=_LONGEST_ACTIVITY,
            heartbeat_timeout=HEARTBEAT_TIMEOUT,
            retry_policy=RetryPolicy(maximum_attempts=1),
        )


@workflow.defn(name="Firing")
class FiringWorkflow:
    """One firing of a schedule. It ends once the store has decided whether the firing makes a task."""

    @workflow.run
    async def run(self, schedule_id: str) -> None:
        info = workflow.info()
        fired = info.typed_search_attributes.get(_SCHEDULED_TIME) or info.workflow_start_time
        await workflow.execute_activity(
            "fire",
            args=[schedule_id, fired.timestamp()],
            start_to_close_timeout=HEARTBEAT_TIMEOUT,
            retry_policy=_UNTIL_DONE,
        )


async def _glance(task_id: str) -> StepReport:
    """Work that is soon done costs Temporal half as much when a local activity watches it."""
    return await workflow.execute_local_activity(
        "glance",
        task_id,
        result_type=StepReport,
        start_to_close_timeout=TASK_TIMEOUT,
        retry_policy=_UNTIL_DONE,
    )


async def _activity(name: str, result_type: type[Report], *args: str | int) -> Report:
    return await workflow.execute_activity(
        name,
        args=args,
        result_type=result_type,
        start_to_close_timeout=_LONGEST_ACTIVITY,
        heartbeat_timeout=HEARTBEAT_TIMEOUT,
        retry_policy=_UNTIL_DONE,
    )


def _history_is_long() -> bool:
    """A short history is quick to replay after a restart."""
    info = workflow.info()
    return info.get_current_history_length() > _MAX_HISTORY_EVENTS or info.is_continue_as_new_suggested()
