"""Finding the conversation that a request goes on from, and telling a repeated request from a new one.

The protocol has no ids. So each response that is delivered is noted, as digests of the history and of its own
text, and the next request's history leads back to that note. A message's id is made from the same digests,
which lets the task service take a repeat only once.
"""

import time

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


class History:
    def __init__(self, exchange: Exchange, earlier: list[Line], new: list[Line]) -> None:
        self._exchange, self._chat, headers = exchange, exchange.chat, exchange.request.headers
        named = headers.get(CONVERSATION_HEADER) or headers.get(_OPEN_WEBUI_HEADER, "")
        self._named = checked_id("The conversation's id", named)
        self._earlier, self._asked = earlier, self._digest([*earlier, *new])
        self._key, self._retries = headers.get("Idempotency-Key"), headers.get("X-Stainless-Retry-Count")
        # Only with this header may a client leave the history out.
        self._is_bare = CONVERSATION_HEADER in headers and bool(named) and not self._earlier
        self._message_id = ""

    async def send(self, content: Content) -> Sent:
        """Hand the new message to the task that the history shows, or to a new one."""
        previous = await self._previous()
        self._message_id, taken = await self._identify(previous)
        if taken:
            return Sent(taken)
        task = await self._chat.task(previous and previous.task)
        if previous and task:
            is_current = self._named or not await self._is_edited(previous, task)
            if is_current and previous.request:
                return await self._exchange.respond(self._message_id, content, task, previous.request)
            if is_current:
                sent = await self._exchange.send(self._message_id, content, task.context_id, task)
                is_unseen = task.state is State.COMPLETED and not previous.is_final
                return Sent(sent.task, task.status.text) if is_unseen else sent
        if not (self._named and await self._chat.latest(self._named)):
            content = after_history(((each.role, each.text) for each in self._earlier), content)
        return await self._exchange.send(self._message_id, content, self._named, None)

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

    async def _previous(self) -> ChatTurn | None:
        """The turn whose response the new message follows."""
        if not self._earlier:
            return await self._chat.turn(context=self._named) if self._is_bare else None
        *before, shown = self._earlier
        if self._named:
            return await self._chat.turn(context=self._named, said=shown.digest)
        return await self._chat.turn(asked=self._digest(before), said=shown.digest)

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
        if self._named and not self._is_bare:
            message_id = self._asked
        elif self._earlier:
            message_id = digest(self._asked, previous and previous.message)
        else:
            # With no history, the same words may be meant anew.
            last = previous if self._is_bare else await self._chat.turn(asked=self._asked)
            if last and last.asked == self._asked and self._is_retry_of(last):
                message_id = last.message
            else:
                message_id = digest(self._asked, last and last.message)
        while (task := await self._chat.task_with(message_id)) and self._may_start_again(task):
            message_id = digest(message_id, task.id)
        return message_id, task

    def _is_retry_of(self, turn: ChatTurn) -> bool:
        seconds = {None: _UNMARKED_RETRY_SECONDS, "0": 0}.get(self._retries, _RETRY_SECONDS)
        return micros(time.time() - seconds) < turn.at

    def _may_start_again(self, task: Task) -> bool:
        """A task that failed before any call had no effect. An old one is not what a new chat asks for."""
        if not task.state.terminal:
            return False
        is_old = not (self._earlier or self._named) and task.status.at < time.time() - _RETRY_SECONDS
        return is_old or (task.state is not State.COMPLETED and not task.call_count)
