"""Making a schedule's task, when Temporal fires the schedule or an operator runs it."""

from datetime import UTC, datetime
from uuid import uuid4

from a2a import types as a2a

from tiny_harness import wire
from tiny_harness.config import Settings
from tiny_harness.config.schedules import ScheduleSettings
from tiny_harness.durable.schedules import firing_name, time_meant
from tiny_harness.errors import HarnessError
from tiny_harness.task.budget import Lineage
from tiny_harness.task.people import Participant
from tiny_harness.task.task import Task
from tiny_harness.task_service import Envelope, TaskService
from tiny_harness.telemetry.logs import get_logger
from tiny_harness.telemetry.trace_ids import begin_trace

log = get_logger(__name__)


async def fire(tasks: TaskService, entry: ScheduleSettings, fired_at: float) -> None:
    """It makes one task at most, however often it is called for a firing."""
    meant = time_meant(entry, datetime.fromtimestamp(fired_at, UTC))
    task, is_new = await _open(tasks, entry, firing_name(entry, meant), meant.timestamp())
    firing = f"schedule {entry.id}, due at {meant.isoformat()},"
    if is_new:
        log.info("%s started task %s", firing, task.id)
    elif task.state.terminal or task.due_at == meant.timestamp():
        log.info("%s is covered by task %s", firing, task.id)
    else:
        log.warning("%s is skipped, because its task %s is still %s", firing, task.id, task.state)


async def run_now(tasks: TaskService, entry: ScheduleSettings) -> str:
    """The new task's id."""
    task, is_new = await _open(tasks, entry, str(uuid4()), datetime.now(UTC).timestamp())
    if not is_new:
        raise HarnessError(
            f"The last task of {entry.id}, {task.id}, had not ended. Wait for it, or use `tasks cancel`."
        )
    return task.id


def entry_named(settings: Settings, schedule_id: str) -> ScheduleSettings:
    for entry in settings.schedules:
        if entry.id == schedule_id:
            return entry
    raise HarnessError(f"The agent {settings.agent.id} has no such schedule. `schedules list` shows them.")


async def _open(
    tasks: TaskService, entry: ScheduleSettings, message_id: str, due_at: float
) -> tuple[Task, bool]:
    """The new task and True, or the one that takes its place and False."""
    message = a2a.Message(
        message_id=message_id, role=a2a.Role.ROLE_USER, parts=[a2a.Part(text=entry.message)]
    )
    sent = Envelope(Participant(entry.owner), str(uuid4()), message_id, entry.context_id)
    task = await tasks.open(sent, wire.incoming(message), Lineage(), begin_trace({}), due_at=due_at)
    return task, task.id == sent.task_id
