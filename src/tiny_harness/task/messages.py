"""What a message from the reporter does to a task: it answers a request, or waits for the model."""

import time

from tiny_harness.task.decisions import AlreadyDecided, expire_requests, too_late, verdict_of
from tiny_harness.task.events import MessageReceived
from tiny_harness.task.requests import (
    NO_REQUEST,
    Incoming,
    Request,
    Response,
    Verdict,
    contradicts,
    read_reply,
)
from tiny_harness.task.states import Overtaken, State
from tiny_harness.task.task import Task
from tiny_harness.task.transcript import UserMessage

MAX_UNREAD = 20
READING_SECONDS = 2
"""A yes that arrives sooner after an approval replaced another request was probably meant for that one."""


class InboxFull(Exception):
    pass


def receive(task: Task, message: Incoming) -> None:
    """The task must have all its calls loaded, as the message may reply to any of them."""
    showing = task.status.request
    expire_requests(task)  # Its timer may be late.
    verdict, request, waiting = (
        _earlier_verdict(task, message, showing),
        task.status.request,
        task.status.waiting,
    )
    late = too_late(verdict) if verdict else ""
    if verdict and not request and (task.state.terminal or contradicts(message, verdict)):
        raise AlreadyDecided(verdict)
    if task.state.terminal:
        raise Overtaken
    task.goal = task.goal or (message.text or ", ".join(file.name for file in message.files))[:1000]
    task.attach(message.files)
    task.new_events.append(MessageReceived(task.next_seq(), message.original))
    if request and verdict:
        task.show(request, f"{late} ")
    elif request and message.reply == NO_REQUEST:
        _keep_for_model(task, message)
        task.show(request, "Your message came before this request, so it will be read after your reply. ")
    elif request:
        _respond(task, request, message)
    elif waiting and (verdict or task.state is State.AUTH_REQUIRED):
        task.show_wait(waiting, f"{late or 'Only an approver can decide, so your reply changed nothing.'} ")
    elif verdict:
        task.say(late)
    else:
        _keep_for_model(task, message)
        _wake_sleepers(task)
    task.owe_wake()


def _keep_for_model(task: Task, message: Incoming) -> None:
    if len(task.inbox) >= MAX_UNREAD:
        raise InboxFull
    text = (message.reply == NO_REQUEST and message.beside) or message.text
    task.inbox.append(UserMessage(text, files=message.files))


def _wake_sleepers(task: Task) -> None:
    for call in task.open_calls:
        if call.waiting and call.waiting.reason == "time":
            call.waiting = None
            call.take_news()
    if task.status.waiting and not task.update_status():
        task.show_wait(task.status.waiting, "Your message will be read after this wait. ")


def _earlier_verdict(task: Task, message: Incoming, showing: Request | None) -> Verdict | None:
    """How the request that the message is meant for has ended, unless it is being put again."""
    meant = str(message.reply["request_id"]) if message.reply else showing and showing.request_id
    if not meant or (task.status.request and task.status.request.request_id == meant):
        return None
    return verdict_of(task, meant)


def _respond(task: Task, request: Request, message: Incoming) -> None:
    is_approval, response = request.type == "approval", _response(request, message)
    is_hasty = not message.reply and time.time() < task.replaced_at + READING_SECONDS
    if is_approval and is_hasty and (response is None or response.approved):
        task.show(request, "This is a new request, so your reply did not count for it. ")
    elif response:
        asking = (call for call in task.open_calls if call.asks_reporter)
        next(call for call in asking if call.request == request).respond(response, task.user, "reply")
        task.move(State.WORKING)
    else:
        cure = "A call is approved as it stands, by a yes with nothing added. " if is_approval else ""
        task.show(request, f"That did not answer this request. {cure}")


def _response(request: Request, message: Incoming) -> Response | None:
    """A screen that takes out what was added to a yes does not make it a plain one."""
    response = read_reply(request, message)
    if response and response.approved and message.unscreened:
        as_sent = read_reply(request, message.unscreened)
        return response if as_sent and as_sent.approved else None
    return response
