"""A task as it is shown to a caller who may not see its details."""

from dataclasses import replace

from tiny_harness.config.service import ServerSettings
from tiny_harness.task.details import without_details
from tiny_harness.task.events import Status, StatusChanged
from tiny_harness.task.people import Participant, is_among
from tiny_harness.task.snapshot import Snapshot
from tiny_harness.task.states import State

_ENDINGS = {State.FAILED: "The task failed.", State.REJECTED: "The task was rejected."}


def sees_details(server: ServerSettings, participant: Participant | None) -> bool:
    return is_among(participant, (*server.details_for, *server.trusted_agents, *server.operators))


def plain_snapshot(snapshot: Snapshot) -> Snapshot:
    task, agent = snapshot.task, snapshot.task.agent
    return snapshot._replace(
        task=task.model_copy(update={"status": _plain_status(task.status, agent)}),
        history=[plain_event(e, agent) if isinstance(e, StatusChanged) else e for e in snapshot.history],
        has_details=False,
    )


def plain_event(event: StatusChanged, agent: str) -> StatusChanged:
    return StatusChanged(event.seq, _plain_status(event.status, agent), without_details(event.metadata))


def _plain_status(status: Status, agent: str) -> Status:
    if request := status.request:  # Whoever approves must still see all that will run.
        text = status.text.replace(f"{request.asked_by} asks: ", "", 1)
        return replace(status, text=text, request=replace(request, asked_by=agent))
    if waiting := status.waiting:
        plain = replace(waiting, note=None)
        return replace(status, text=status.text.replace(waiting.text, plain.text), waiting=plain)
    if status.state is State.WORKING and not status.spoken:
        return replace(status, text="")
    return status if status.is_refusal else replace(status, text=_ENDINGS.get(status.state, status.text))
