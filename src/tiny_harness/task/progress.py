"""How a runner moves a task on: it takes the task, and brings it the model's replies and the calls' results.

A rule that makes it the model's turn also begins that step, so that the two share one commit.
"""

import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from tiny_harness.task import notes
from tiny_harness.task.approvals import Terms
from tiny_harness.task.calls import Call
from tiny_harness.task.delegation import ChildSnapshot
from tiny_harness.task.files import MAX_FILES, Attachment
from tiny_harness.task.requests import Request, Response
from tiny_harness.task.states import Overtaken, State
from tiny_harness.task.task import Conversation, Owner, Task
from tiny_harness.task.timeline import TimelineEntry
from tiny_harness.task.transcript import Outcome, Reply, Summary, UserMessage
from tiny_harness.task.waiting import Waiting

MAX_CALLS = 64
"""In one step."""
_STALE_TIME_SECONDS = 300
CUT_OFF = "The arguments were cut off, so nothing ran."
_BAD_ENDINGS = {
    "cut_off": "The model's answer was cut off at its output limit (max_output_tokens).",
    "refused": "The model refused to answer.",
    "done": "The model's answer was empty.",
}


@dataclass(frozen=True)
class TypedAnswer:
    """What an agent with `[agent] output` makes of a reply's text: its JSON, or what is wrong with it."""

    json: str = ""
    problem: str = ""


def claim(task: Task, owner_id: str, commands: Collection[str] = ()) -> None:
    """Begin a new attempt. Whatever the last one writes from now on is refused."""
    task.attempt += 1
    task.owner = Owner(owner_id, time.time())
    for call in task.open_calls:
        call.interrupt()
    begin_step(task, commands)


def begin_step(task: Task, commands: Collection[str] = ()) -> None:
    """Make the transcript ready for the model, if it is its turn. An opening command stays in the inbox."""
    task.enforce_deadline()
    if not task.is_stepping:
        return
    if reason := task.budget.exhausted(task.steps, task.usage):
        task.end(State.FAILED, reason)
        return
    _retract(task)
    if task.state is State.SUBMITTED:
        task.move(State.WORKING)
    # A delegated request was written by a model, and commands are for people.
    if task.transcript_length or task.budget.ancestors or not _is_command(task.inbox[0], commands):
        _tell_time(task)
        task.record(*task.inbox)
        task.inbox = []


def retry_step(task: Task, seconds: float) -> None:
    task.failures += 1
    task.retry_at = time.time() + seconds
    begin_step(task)


def take_text_back(task: Task) -> None:
    """The model that streamed it has failed."""
    if not task.is_stepping:
        raise Overtaken
    _retract(task)


def retry_without(task: Task, suspects: list[str]) -> None:
    task.suspects = suspects
    begin_step(task)


def take_summary(task: Task, summary: Summary) -> None:
    task.record(summary)
    task.compactions += 1
    begin_step(task)


def take_command_output(task: Task, text: str, chosen: Conversation, commands: Collection[str]) -> None:
    task.conversation = chosen
    del task.inbox[0]
    _answer(task, text, streamed="")
    begin_step(task, commands)


def take_reply(task: Task, reply: Reply, streamed: str = "", typed: TypedAnswer | None = None) -> None:
    """`streamed` is the part of its text that is stored already."""
    task.steps += 1
    task.failures = task.compactions = 0
    was_silent, task.was_silent = task.was_silent, False
    if len(reply.calls) > MAX_CALLS:
        task.end(State.FAILED, f"The model made over {MAX_CALLS} tool calls in one step. None was run.")
    elif reply.calls and reply.stop != "refused":
        _open_calls(task, reply)
    elif reply.stop == "done" and reply.text.strip():
        task.record(reply)
        _take_typed(task, typed) if typed else _answer(task, reply.text, streamed)
    elif reply.stop == "done" and task.call_count:
        _take_silence(task, again=was_silent, needs_data=typed is not None)
    else:
        if reply.text.strip() or reply.stop == "refused":
            task.record(Reply(reply.text, usage=reply.usage, stop=reply.stop, source=reply.source))
        detail = f" {reply.text}" if reply.stop == "refused" else ""
        task.end(State.FAILED, (_BAD_ENDINGS[reply.stop] + detail).strip())
    if task.state is not State.FAILED:
        task.conversation.left_out += task.suspects
    task.suspects = []
    begin_step(task)


def ask(task: Task, number: int, request: Request | None, terms: Terms | None = None) -> None:
    task.call(number).ask(request, terms)
    task.update_status()


def park(task: Task, number: int, waiting: Waiting) -> None:
    call = task.call(number)
    call.park(waiting)
    has_news = task.inbox if waiting.reason == "time" else call.callback and call.callback.is_answered
    if has_news:
        call.waiting = None
        call.take_news()
    task.update_status()


def finish_call(
    task: Task, number: int, outcome: Outcome, text: str, files: Sequence[Attachment] = ()
) -> None:
    call = task.call(number)
    if not (call.response and call.response.files == files):  # The user's own are not handed back to them.
        task.attach(files)
        if not task.publish(files):
            text += f"\n[The user does not get all these files: a task hands out at most {MAX_FILES}.]"
    task.resolve(call, outcome, text, files)
    if not task.update_status():
        task.report()
    begin_step(task)


def take_late_result(task: Task, number: int, text: str, files: Sequence[Attachment] = ()) -> None:
    """The success of a call whose attempt was overtaken. The task must have all its calls loaded."""
    call = task.calls[number]
    if call.entry.outcome:
        call.settle(text, "tool", happened=True)
    elif call.in_doubt and not call.callback:
        finish_call(task, number, "ok", text, files)
        task.owe_wake()
    else:
        raise Overtaken


def follow_child(task: Task, number: int, child: ChildSnapshot) -> None:
    call = task.call(number)
    delegation = call.open_delegation
    news = child.progress if child.progress != delegation.progress else ""
    if delegation.must_wake_child(child.waiting, len(task.inbox)):
        child = child._replace(waiting=None)
    state = call.sub_task and call.sub_task.state
    if not delegation.changed_at or (state, call.waiting) != (child.sub_task.state, child.waiting):
        delegation.changed_at = time.time()
    call.note_child(child)
    if not task.state.terminal:
        call.ask(child.request)
        if not task.update_status():
            task.report(news and f"{delegation.peer}: {news}")


def adopt_context(task: Task, number: int, context_id: str) -> None:
    delegation = task.call(number).open_delegation
    delegation.context_id = task.conversation.peer_contexts[delegation.peer] = context_id


def hold_response(task: Task, number: int, response: Response, next_request: Request) -> None:
    """The child has asked more than one thing, and takes all the responses together."""
    delegation = task.call(number).open_delegation
    if not (task.state.terminal or response in delegation.held):
        delegation.held.append(response)
        ask(task, number, next_request)


def pass_responses(task: Task, number: int, may_still_show: Request | None) -> None:
    """The child has the responses. Some peers show their request a while longer all the same."""
    delegation = task.call(number).open_delegation
    delegation.responses += 1
    delegation.held, delegation.changed_at = [], time.time()
    delegation.answered = (may_still_show.request_id, time.time()) if may_still_show else None
    if not task.state.terminal:
        ask(task, number, None)


def _is_command(message: UserMessage, commands: Collection[str]) -> bool:
    return not message.files and message.text.split(maxsplit=1)[0] in commands


def _tell_time(task: Task) -> None:
    """In the transcript and not in the instructions, so that all that came before stays cached."""
    told_at = task.told_time_at
    if told_at is not None and (task.inbox or time.time() > told_at + _STALE_TIME_SECONDS):
        task.told_time_at = time.time()
        task.record(notes.current_time())


def _answer(task: Task, text: str, streamed: str) -> None:
    if task.inbox:
        _retract(task)
        task.say(text)
        return
    goes_on = bool(streamed) and text.startswith(streamed)
    if rest := text.removeprefix(streamed) if goes_on else text:
        task.write(rest, append=goes_on)
    # The last chunk is empty: some clients show its text as a whole answer, beside that of the status.
    task.write("", append=True, last=True)
    task.move(State.COMPLETED, text)


def _take_typed(task: Task, typed: TypedAnswer) -> None:
    if typed.problem and (spent := task.budget.exhausted(task.steps, task.usage)):
        task.end(State.FAILED, f"{spent} Its last answer did not fit [agent] output: {typed.problem}")
    elif typed.problem:
        task.record(notes.wrong_shape(typed.problem))
    elif not task.inbox:
        task.write(typed.json, append=False, last=True, is_data=True)
        task.move(State.COMPLETED, typed.json, is_data=True)


def _take_silence(task: Task, *, again: bool, needs_data: bool) -> None:
    """Some models say nothing more once their calls are made. A task that has paid must not fail for that."""
    if not (again or task.budget.exhausted(task.steps, task.usage)):
        task.was_silent = True
        task.record(UserMessage(notes.GO_ON))
    elif not needs_data and all(call.entry.outcome == "ok" for call in task.step_calls):
        task.record(reply := Reply("The model gave no answer, but its last calls succeeded."))
        _answer(task, reply.text, streamed="")
    else:
        task.end(State.FAILED, _BAD_ENDINGS["done"])


def _open_calls(task: Task, reply: Reply) -> None:
    children = (call.sub_task.usage for call in task.step_calls if call.sub_task)
    task.earlier_usage = sum(children, task.earlier_usage)
    task.first_call, taken = task.call_count, {""}
    for index, made in enumerate(reply.calls):
        number = task.first_call + index
        taken.add(call_id := f"call_{task.id[:8]}_{number}" if made.id in taken else made.id)
        task.calls[number] = Call(
            number=number,
            position=task.transcript_length + 1 + index,
            tool_call=replace(made, id=call_id, arguments=made.arguments or "{}"),
            tool=made.name,
            entry=TimelineEntry(name=made.name),
            key=task.call_id(number),
        )
    task.call_count += len(reply.calls)
    task.record(replace(reply, calls=tuple(call.tool_call for call in task.step_calls)))
    task.transcript_length += len(reply.calls)
    _retract(task)
    task.say(reply.text.strip())
    if reply.stop == "cut_off":  # Its arguments may parse and still be incomplete.
        finish_call(task, task.call_count - 1, "error", CUT_OFF)


def _retract(task: Task) -> None:
    if task.text_from:
        task.write("", append=False)
