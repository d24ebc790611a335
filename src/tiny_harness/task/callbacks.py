"""What a post does to a task: one to a call's callback URL, or a push from a call's child."""

import hmac

from tiny_harness.task.task import Task


class UnknownCallback(Exception):
    pass


class LateCallback(Exception):
    pass


class RepeatedCallback(Exception):
    """The first post counts, and this one changes nothing."""


def take_answer(task: Task, number: str, token: str, answer: str) -> None:
    """The task must have all its calls loaded."""
    call = next((call for call in task.calls.values() if str(call.number) == number), None)
    callback = call and call.callback
    if not (
        call and callback and hmac.compare_digest(callback.token.encode(), token.encode(errors="replace"))
    ):
        raise UnknownCallback
    if callback.is_answered:
        raise RepeatedCallback
    if call.entry.outcome or task.is_overdue or callback.has_expired:
        raise LateCallback
    callback.is_answered, callback.answer, call.waiting = True, answer, None
    call.take_news()
    task.update_status()
    task.owe_wake()


def take_push(task: Task, call_id: str, token: str) -> bool:
    """Have that call look at its child again. False if no open call has that id and token."""
    for call in task.open_calls:
        if call_id == task.call_id(call.number) and call.delegation and call.delegation.accepts_push(token):
            call.take_news()
            task.owe_wake()
            return True
    return False
