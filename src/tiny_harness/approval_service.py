"""Deciding an approval, for the route and for the command alike."""

from contextlib import suppress

from tiny_harness.agent.screens.messages import screened_decision
from tiny_harness.agent.screens.screen import Screen, Screening
from tiny_harness.agent.tools.arguments import schema_problems
from tiny_harness.config.values import is_valid_id
from tiny_harness.durable.dispatcher import Dispatcher
from tiny_harness.store.files import StoredFile
from tiny_harness.store.rows import UnknownTask
from tiny_harness.store.store import Store
from tiny_harness.task import decisions
from tiny_harness.task.approvals import Channel, Decision
from tiny_harness.task.calls import Call
from tiny_harness.task.edits import BadEdit
from tiny_harness.task.people import Participant
from tiny_harness.task.task import Task


class UnknownApproval(Exception):
    """There is no such request, or it is not the caller's to decide."""


class OwnRequest(UnknownApproval):
    pass


async def decide(
    store: Store,
    approval_id: str,
    decision: Decision,
    by: Participant,
    via: Channel,
    on_message: Screen | None = None,
) -> Task:
    """Dispatch the task afterwards. Raises UnknownApproval, AlreadyDecided, BadEdit or Refused."""
    if not (is_valid_id(approval_id) and (found := await store.approvals.find(approval_id))):
        raise UnknownApproval
    approval, audience = found
    if audience.is_own(by):
        raise OwnRequest
    # Whoever can run the command can write to the store, so no list of people would hold them back.
    if via != "command" and not audience.admits(by):
        raise UnknownApproval
    if on_message:
        decision = await screened_decision(Screening(on_message, by), decision, approval.arguments)

    def take(task: Task) -> None:
        call = decisions.decide(task, approval_id, decision, by, via)
        schema = call.terms and call.terms.parameters
        if call.edited is not None and schema and (problems := schema_problems(call.edited, schema)):
            raise BadEdit(f"The tool does not take those arguments: {'; '.join(problems):.500}")

    try:
        return await store.change(approval.task_id, take)
    except UnknownTask:
        raise UnknownApproval from None


async def file_of(store: Store, approval_id: str, file_id: str, by: Participant | None) -> StoredFile:
    """One that an open request names, for somebody who may decide it. Raises UnknownApproval."""
    found = await store.approvals.find(approval_id) if is_valid_id(approval_id) else None
    if not (found and by and found[1].admits(by)):
        raise UnknownApproval
    with suppress(UnknownTask):
        task = await store.get(found[0].task_id, all_calls=False)
        call = next((call for call in task.open_calls if _shows_file(call, approval_id, file_id)), None)
        for stored in await store.files.of_conversation(task, call.number) if call else ():
            if stored.file.id == file_id:
                return stored
    raise UnknownApproval


def _shows_file(call: Call, approval_id: str, file_id: str) -> bool:
    is_open = call.request and call.request.request_id == approval_id and not call.response
    return bool(is_open and call.terms and any(file.id == file_id for file in call.terms.files))


async def recheck_requests(store: Store, dispatcher: Dispatcher) -> None:
    """Wake each task whose open request was made under other rules, so that the current ones apply to it."""

    def wake(task: Task) -> None:
        for call in task.open_calls:
            if call.has_own_approval:
                call.take_news()
        task.owe_wake()

    for task_id in await store.approvals.tasks_under_other_rules():
        await dispatcher.wait_for_room()
        with suppress(UnknownTask):
            dispatcher.dispatch(await store.change(task_id, wake, all_calls=False))
            await store.approvals.mark_rechecked(task_id)
