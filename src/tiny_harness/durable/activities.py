"""The activities. Only ids, numbers and fixed words leave here for Temporal's history, in errors too."""

from collections.abc import Awaitable, Callable
from contextlib import suppress

import anyio
from temporalio import activity
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory

from tiny_harness.agent.agent import Agent
from tiny_harness.concurrency import racing
from tiny_harness.config.schedules import ScheduleSettings
from tiny_harness.durable.dispatcher import Dispatcher
from tiny_harness.durable.heartbeat import beat
from tiny_harness.durable.workflows import CallReport, StepReport
from tiny_harness.runner.runners import Pause, Runners
from tiny_harness.store.database import StoreUnavailable
from tiny_harness.store.rows import UnknownTask
from tiny_harness.telemetry.logs import get_logger

log = get_logger(__name__)

Fire = Callable[[ScheduleSettings, float], Awaitable[None]]
"""Makes the task of a schedule that fired at that time."""

PULSE_SECONDS = 4
_GLANCE_SECONDS = 2
"""Well within the time limit of a workflow task, which a local activity holds open."""
_SEARCH_ATTEMPTS = 40
"""About two minutes of offering a task to the workers of its queue."""
_LONGEST_TIMER_SECONDS = 30 * 86400
"""A caller chooses the deadline, and Temporal cannot hold just any duration."""


class Activities:
    def __init__(self, agent: Agent, runners: Runners, dispatcher: Dispatcher, fire: Fire) -> None:
        self._agent, self._runners, self._dispatcher, self._fire = agent, runners, dispatcher, fire

    @activity.defn
    async def glance(self, task_id: str) -> StepReport:
        """Like `step`, but only for a moment. If the runner is still at work, the report says nothing."""
        with anyio.move_on_after(_GLANCE_SECONDS), suppress(StoreUnavailable, UnknownTask):
            pause = await self._runners.join(task_id)
            # Work that is due goes through the queue, or a stopping worker would get it back at once.
            if pause != Pause(0):
                return _report(pause)
        return StepReport(ended=False, calls=[])

    @activity.defn
    async def step(self, task_id: str) -> StepReport:
        """Watch the task's runner, and say what the task then waits for. Canceling this leaves it running.

        It spans any number of the model's steps. Recorded histories have the name, so that stays.
        """
        try:
            async with racing(_pulse):
                pause = await self._runners.join(task_id)
        except StoreUnavailable:
            raise ApplicationError("store unavailable", category=ApplicationErrorCategory.BENIGN) from None
        except UnknownTask:
            return self._leave_to_another_worker(task_id)
        return _report(pause)

    @activity.defn
    async def call(self, task_id: str, number: int) -> CallReport:
        """Only a workflow that release 0.1 began asks this. The answer leads it on to `step`."""
        return CallReport(done=True)

    @activity.defn
    async def heartbeat(self) -> None:
        async with racing(_pulse):
            await beat(self._agent, self._dispatcher)

    @activity.defn
    async def fire(self, schedule_id: str, fired_at: float) -> None:
        entry = next((each for each in self._agent.settings.schedules if each.id == schedule_id), None)
        if entry and not self._agent.stopping.is_set():
            try:
                await self._fire(entry, fired_at)
            except StoreUnavailable:
                raise ApplicationError(
                    "store unavailable", category=ApplicationErrorCategory.BENIGN
                ) from None
        elif entry or activity.info().attempt < _SEARCH_ATTEMPTS:  # Another worker may have a newer file.
            raise ApplicationError("left to another worker", category=ApplicationErrorCategory.BENIGN)
        else:
            log.warning(
                "Temporal fired the schedule %s, which is not in this agent's settings. "
                "Give all its processes the same file, and restart one.",
                schedule_id,
            )

    def _leave_to_another_worker(self, task_id: str) -> StepReport:
        """The task may be in the store of another deployment, which needs its workflow to go on."""
        attempt = activity.info().attempt
        if attempt == 1:
            log.warning(
                "Temporal has a workflow for task %s, which is not in this store. It was deleted, or another "
                'deployment also uses the queue "%s". If so, give each its own [temporal] task_queue.',
                task_id,
                self._agent.settings.task_queue,
            )
        if attempt < _SEARCH_ATTEMPTS:
            raise ApplicationError("unknown task", category=ApplicationErrorCategory.BENIGN)
        return _report(None)


def _report(pause: Pause | None) -> StepReport:
    if pause is None:
        return StepReport(ended=True, calls=[])
    timer = pause.seconds and min(pause.seconds, _LONGEST_TIMER_SECONDS)
    return StepReport(ended=False, calls=[], waits=True, wait_seconds=timer)


async def _pulse() -> None:
    while True:
        await anyio.sleep(PULSE_SECONDS)
        activity.heartbeat()
