"""Finding the conversation that a request goes on from, and telling a repeated request from a new one.

The protocol has no ids. So each response that is delivered is noted, as digests of the history and of its own
text, and the next request's history leads back to that note. A message's id is made from the same digests,
which lets the task service take a repeat only once.
"""

import re
import time
from typing import NamedTuple

from tiny_harness.agent.screens.screen import Refused
from tiny_harness.chat_service import Pause, Sent
from tiny_harness.store.tables import micros
from tiny_harness.store.turns import ChatTurn
from tiny_harness.task.decisions import verdict_of
from tiny_harness.task.states import State
from tiny_harness.task.task import Task
from tiny_harness.web.protocols.common import Content, Exchange, after_history, checked_id, digest
from tiny_harness.web.protocols.openai.request import Line, text_digest

CONVERSATION_HEADER = "X-Conversation-Id"
_OPEN_WEBUI_HEADER = "X-OpenWebUI-Chat-Id"
_RETRY_SECONDS = 3600
"""How long after a task's end a retry may still come for it."""
_UNMARKED_RETRY_SECONDS = 10
"""The same, after a response that was delivered, for a client that does not mark its retries."""
_MAX_UNANSWERED = 5
"""How many messages back to look for one that a task has taken."""
_REFERENCE = re.compile(r"\(Request [0-9a-f]{8}\)")


class _CutOff(NamedTuple):
    """A task whose response the history lacks."""

    task: Task
    messages: int
    """How many of the new messages it has taken."""
    is_seen: bool
    """Whether the client was told of its end, by an error."""


class History:
    def __init__(self, exchange: Exchange, earlier: list[Line], new: list[Line]) -> None:
        self._exchange, self._chat, headers = exchange, exchange.chat, exchange.request.headers
        named = headers.get(CONVERSATION_HEADER) or headers.get(_OPEN_WEBUI_HEADER, "")
        self._named = checked_id("The conversation's id", named)
        self._earlier, self._new, self._asked = earlier, new, self._digest([*earlier, *new])
        self._key, self._retries = headers.get("Idempotency-Key"), headers.get("X-Stainless-Retry-Count")
        # Only with this header may a client leave the history out.
        self._is_bare = CONVERSATION_HEADER in headers and bool(named) and not self._earlier
        self._message_id = ""

    async def send(self, contents: list[Content]) -> Sent:
        """Hand the new messages to the task that the history shows, or to a new one."""
        try:
            return await self._send(contents)
        except Refused:
            # A refused reply leaves no record, and a front end sends it again with each later message.
            if len(contents) == 1:
                raise
            return await self._send([*([] for _ in contents[1:]), contents[-1]])

    async def _send(self, contents: list[Content]) -> Sent:
        exchange, previous = self._exchange, await self._previous()
        self._message_id, taken = await self._identify(previous)
        task = await self._chat.task(previous and previous.task)
        is_seen = previous is not None and previous.is_final
        if cut_off := await self._cut_off(previous):
            task, is_seen, contents = cut_off.task, cut_off.is_seen, contents[cut_off.messages :]
        content = [part for each in contents for part in each]
        if taken:
            sent = Sent(taken)
        elif task and cut_off:
            sent = await exchange.send(self._message_id, content, task.context_id, task)
        elif not (previous and task) or (not self._named and await self._is_edited(previous, task)):
            return await self._send_unmatched(content)
        elif previous.request:
            return await exchange.respond(self._message_id, content, task, previous.request)
        else:
            after = await self._chat.latest(task.context_id) if self._is_bare else task
            sent = await exchange.send(self._message_id, content, task.context_id, after)
        if is_seen or not task or sent.task.id == task.id or sent.task.context_id != task.context_id:
            return sent
        return Sent(sent.task, await self._chat.ending(task))

    async def note(self, pause: Pause, text: str) -> None:
        """Call before the response ends, so that the next request finds it."""
        request = pause.status.request
        turn = ChatTurn(
            task=pause.task.id,
            context=pause.task.context_id,
            message=self._message_id,
            asked=self._asked,
            said=text_digest(text),
            request=request.request_id if request else "",
            is_final=pause.status.state.terminal,
            at=micros(time.time()),
        )
        await self._chat.note(turn)

    def _digest(self, messages: list[Line]) -> str:
        return digest(self._named, [(message.role, message.digest) for message in messages])

    async def _send_unmatched(self, content: Content) -> Sent:
        latest = await self._chat.latest(self._named) if self._named else None
        if latest is None:
            content = after_history(((each.role, each.text) for each in self._earlier), content)
        after = latest if self._earlier or self._is_bare else None  # Otherwise the first message was edited.
        return await self._exchange.send(self._message_id, content, self._named, after)

    async def _previous(self) -> ChatTurn | None:
        """The turn whose response the new message follows."""
        if not self._earlier:
            return await self._chat.turn(context=self._named) if self._is_bare else None
        *before, shown = self._earlier
        match = {"said": shown.digest, **({"context": self._named} if self._named else {})}
        if turn := await self._chat.turn(asked=self._digest(before), **match):
            return turn
        # A client may trim its history. A reference is enough to tell which approval it shows.
        return await self._chat.turn(**match) if self._named or _REFERENCE.search(shown.text) else None

    async def _cut_off(self, previous: ChatTurn | None) -> _CutOff | None:
        """After an error or a stop, a front end sends the message again, followed by the user's next one."""
        for count in range(1, len(self._new))[::-1][:_MAX_UNANSWERED]:
            if found := await History(self._exchange, self._earlier, self._new[:count])._taken(previous):
                task, turn = found
                if task.state is State.REJECTED and not task.status.is_refusal:
                    continue  # The model never read it.
                return _CutOff(task, count, is_seen=bool(turn and turn.is_final and task.state.has_failed))
        if previous is None and self._earlier:  # It may have kept a part of the response.
            before = self._earlier[:-1]
            end = max((at + 1 for at, line in enumerate(before) if line.role == "assistant"), default=0)
            history = History(self._exchange, before[:end], before[end:])
            if (found := await history._taken(await history._previous())) and found[1] is None:
                return _CutOff(found[0], 0, is_seen=False)
        return None

    async def _taken(self, previous: ChatTurn | None) -> tuple[Task, ChatTurn | None] | None:
        """The last task that took this request, with its response if that was delivered."""
        message_id, last = await self._first_id(previous)
        found = None
        while task := await self._chat.task_with(message_id):
            found = task, await self._chat.turn(context=task.context_id, message=message_id)
            message_id = digest(message_id, task.id)
        if not found and last and (task := await self._chat.task(last.task)):
            return (task, last) if task.state.has_failed or _is_within(last, _RETRY_SECONDS) else None
        return found

    async def _is_edited(self, turn: ChatTurn, task: Task) -> bool:
        """Whether the user has already said something else after this turn, and got an answer to it."""
        if turn.request:  # An edit cannot undo a decision, so a reply to an approval always goes to its task.
            return verdict_of(task, turn.request) == "answered"
        newest = await self._chat.turn(context=turn.context)
        later = await self._chat.task(newest.task) if newest and newest.task != task.id else None
        return later is not None and later.created_at > task.created_at and not later.state.has_failed

    async def _identify(self, previous: ChatTurn | None) -> tuple[str, Task | None]:
        """The message's id, and the task that has taken it if this is a repeat."""
        if self._key:
            message_id = digest(self._asked, self._key)
            return message_id, await self._chat.task_with(message_id)
        message_id, last = await self._first_id(previous)
        seconds = {None: _UNMARKED_RETRY_SECONDS, "0": 0}.get(self._retries, _RETRY_SECONDS)
        if last and _is_within(last, seconds):
            message_id = last.message
        while (task := await self._chat.task_with(message_id)) and self._may_start_again(task):
            message_id = digest(message_id, task.id)
        return message_id, task

    async def _first_id(self, previous: ChatTurn | None) -> tuple[str, ChatTurn | None]:
        """With no history, the same words may be meant anew. Then this also gives the turn that had them."""
        if self._named and not self._is_bare:
            return self._asked, None
        if self._earlier:
            return digest(self._asked, previous and previous.message), None
        last = previous if self._is_bare else await self._chat.turn(asked=self._asked)
        same = last if last and last.asked == self._asked else None
        return digest(self._asked, last and last.message), same

    def _may_start_again(self, task: Task) -> bool:
        """A task that failed before any call had no effect. An old one is not what a new chat asks for."""
        if not task.state.terminal:
            return False
        is_old = not (self._earlier or self._named) and task.status.at < time.time() - _RETRY_SECONDS
        return is_old or (task.state is not State.COMPLETED and not task.call_count)


def reference(pause: Pause) -> str:
    """Two requests for approval may have the same words, and a yes must find the one that was shown."""
    request = pause.status.request
    return f" (Request {digest(request.request_id)[:8]})" if request and request.type == "approval" else ""


def _is_within(turn: ChatTurn, seconds: float) -> bool:
    return micros(time.time() - seconds) < turn.at
