"""A new task that goes on from where a failed one stopped."""

from collections.abc import Iterable
from uuid import uuid4

from tiny_harness.errors import HarnessError
from tiny_harness.task.budget import Budget
from tiny_harness.task.events import MessageReceived
from tiny_harness.task.notes import RETRY, is_note
from tiny_harness.task.states import State
from tiny_harness.task.task import Task
from tiny_harness.task.transcript import Entry, JsonObject, UserMessage
from tiny_harness.telemetry.spans import TraceIds


class CannotRetry(HarnessError):
    pass


def check_retry(task: Task) -> None:
    if task.state is not State.FAILED:
        raise CannotRetry(f"The task {task.id} is {task.state}. Only a failed one can be retried.")
    if task.retried_as:
        raise CannotRetry(f"The task {task.id} has been retried already, as {task.retried_as}.")
    if task.open_calls:
        raise CannotRetry(f"The task {task.id} is still canceling or checking its calls. Try again soon.")


def successor(
    failed: Task, transcript: Iterable[Entry], budget: Budget, trace: TraceIds, *, tells_time: bool
) -> Task:
    """The user's words come again, since the model may be shown only the calls of a task that failed."""
    read = [entry for entry in transcript if isinstance(entry, UserMessage) and not is_note(entry)]
    unread = [message for message in failed.inbox if message.text != RETRY]
    task = Task(
        id=str(uuid4()),
        agent=failed.agent,
        reporter=failed.reporter,
        user=failed.user,
        context_id=failed.context_id,
        conversation=failed.conversation,
        budget=budget,
        trace=trace,
        is_follow_up=True,
        due_at=failed.due_at,
        retry_of=failed.id,
        earlier_tries=(*failed.earlier_tries, failed.id),
        first_tried_at=failed.first_tried_at or failed.created_at,
        goal=failed.goal,
        inbox=[*([UserMessage(RETRY)] if read else []), *read, *unread] or [UserMessage(failed.goal)],
        told_time_at=0 if tells_time else None,
        plan=failed.plan,
    )
    message: JsonObject = {"messageId": task.id, "role": "ROLE_USER", "parts": [{"text": task.goal}]}
    task.new_events.append(MessageReceived(task.next_seq(), message))
    task.owe_wake()
    return task
