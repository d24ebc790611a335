"""What the protocols share: a request's chat, its message and errors, and a stream of events."""

import hashlib
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Mapping, Sequence
from contextlib import aclosing, contextmanager
from typing import NamedTuple, Self, TypeVar

from a2a import types as a2a
from a2a.utils.errors import A2AError
from pydantic import BaseModel, ValidationError
from pydantic_core import to_json
from sse_starlette import EventSourceResponse
from starlette.requests import Request
from starlette.responses import Response

from tiny_harness.agent.screens.screen import Refused
from tiny_harness.chat_service import ChatService, Sent, Stopping
from tiny_harness.config import Settings
from tiny_harness.config.values import MAX_ID_LENGTH, is_valid_id
from tiny_harness.store.database import StoreUnavailable
from tiny_harness.store.rows import UnknownTask
from tiny_harness.task import requests
from tiny_harness.task.messages import MAX_UNREAD, InboxFull
from tiny_harness.task.people import is_among
from tiny_harness.task.task import Task
from tiny_harness.task.transcript import JsonObject
from tiny_harness.task_service import NoParticipant, NotACaller, NotAccepted
from tiny_harness.telemetry.logs import get_logger
from tiny_harness.telemetry.spans import begin_trace
from tiny_harness.web.intake import NOT_A_CALLER, checked_message, no_participant
from tiny_harness.web.limits import Refusal
from tiny_harness.web.protocols import ROSTER
from tiny_harness.web.state import CONTEXT, RequestContext

log = get_logger(__name__)

Model = TypeVar("Model", bound=BaseModel)
Content = Sequence[a2a.Part]
"""A task's history is kept as A2A messages, whichever protocol brought them."""

WITHDRAWN = "[The text above was interrupted. Please disregard it.]"
DECLINED: JsonObject = {"approved": False, "text": "The user declined."}
"""As a form, it denies an approval, and tells the model that its question gets no answer."""

# Under Uvicorn a stream would cut itself off at a shutdown. This lets us end it with an error first.
_STREAM_GRACE_SECONDS = 2


class Asked(NamedTuple):
    """A task's request. As a token it is an id for the client to send back, and grants nothing."""

    agent: str
    task_id: str
    request_id: str

    @property
    def token(self) -> str:
        return "/".join(self)

    @classmethod
    def parse(cls, token: str) -> Self:
        agent, _, rest = token.partition("/")
        task_id, _, request_id = rest.partition("/")
        return cls(agent, task_id, request_id)


class Exchange:
    """One request that has passed the gate."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.caller: RequestContext = request.scope[CONTEXT]
        agent = self.caller.agent
        self.settings = agent.settings
        self.chat = ChatService(agent.settings, agent.tasks, agent.store, self.caller.participant)

    @property
    def roster(self) -> list[Settings]:
        """The agents that this URL stands for, less those that would refuse the caller."""
        agents: list[Settings] = self.request.scope.get(ROSTER, [self.settings])
        return [each for each in agents if is_among(self.caller.participant, each.server.callers)]

    async def body(self, model: type[Model]) -> Model:
        await self.caller.share.give_way()
        return model.model_validate_json(await self.request.body())

    async def task_of(self, asked: Asked) -> Task:
        if (task := await self.chat.task(asked.task_id)) is None:
            raise UnknownTask
        return task

    async def send(self, message_id: str, content: Content, context_id: str, after: Task | None) -> Sent:
        message = await checked_message(self.caller, _message(message_id, content))
        self.caller.count_user(self.caller.participant)
        return await self.chat.send(message_id, message, context_id, after, begin_trace(self.request.headers))

    async def respond(
        self, message_id: str, reply: Content | JsonObject, task: Task, request_id: str
    ) -> Sent:
        form = reply if isinstance(reply, dict) else None
        content = [a2a.Part(text=to_json(reply).decode())] if isinstance(reply, dict) else reply
        message = await checked_message(self.caller, _message(message_id, content))
        return await self.chat.respond(message_id, message, task, request_id, form)

    @contextmanager
    def refusals(self) -> Generator[None]:
        """Every failure comes out as a Refusal, which each protocol has one form for."""
        try:
            yield
        except Refusal:
            raise
        except Exception as error:
            raise self._refusal(error) from None

    def stream(
        self, events: AsyncGenerator[str], error: Callable[[Refusal], str], headers: Mapping[str, str] = {}
    ) -> Response:
        """Server-sent events. The status has gone out by the time of a failure, so that is an event too."""
        self.caller.share.release_files()

        async def guarded() -> AsyncGenerator[str]:
            try:
                with self.refusals():
                    async with aclosing(events):
                        async for event in events:
                            yield event
            except Refusal as refusal:
                yield error(refusal)

        return EventSourceResponse(
            guarded(), headers=headers, sep="\n", shutdown_grace_period=_STREAM_GRACE_SECONDS
        )

    def _refusal(self, error: Exception) -> Refusal:
        match error:
            case ValidationError():
                first = error.errors()[0]
                place = ".".join(map(str, first["loc"])) or "body"
                return Refusal(400, f"The request's {place:.100} is wrong: {first['msg']:.300}.")
            case A2AError():
                return Refusal(400, error.message)
            case Refused():
                return Refusal(400, error.reason)
            case NotAccepted():
                return Refusal(400, str(error))
            case NoParticipant():
                return Refusal(401, no_participant(self.caller))
            case NotACaller():
                return Refusal(403, NOT_A_CALLER)
            case UnknownTask():
                return Refusal(404, "You have no such task, or it has been deleted. Send a new message.")
            case InboxFull():
                return Refusal(429, f"The task has {MAX_UNREAD} unread messages. Let it catch up.", 1)
            case Stopping():
                return Refusal(503, "The agent is stopping. The task goes on when it is back.", 1)
            case StoreUnavailable():
                log.warning("%s", error)
                return Refusal(503, "The agent's store is unavailable. Try again.", 1)
            case _:
                log.error("a request met an internal error", exc_info=error)
                return Refusal(500, "Internal error")


def checked_id(name: str, value: str) -> str:
    if not is_valid_id(value):
        raise Refusal(400, f"{name} must be at most {MAX_ID_LENGTH} printable characters.")
    return value


def reply_schema(request: requests.Request) -> JsonObject:
    """Of a form that replies to the request."""
    if request.type == "approval":
        field: JsonObject = {"approved": {"type": "boolean", "title": "Approve"}}
    else:
        field = {"text": {"type": "string", "title": "Answer"}}
    return {"type": "object", "properties": field, "required": [*field]}


def digest(*values: object) -> str:
    return hashlib.sha256(to_json(values)).hexdigest()


def after_history(earlier: Iterable[tuple[str, str]], content: Content) -> Content:
    """For a chat that we have no record of. Its roles and texts are only the caller's word, and say so."""
    if not (lines := [f"{role}: {text}" for role, text in earlier if text]):
        return content
    record = "\n".join(["[The chat so far, as the caller reports it:]", *lines, "[The new message:]"])
    return [a2a.Part(text=record), *content]


def _message(message_id: str, content: Content) -> a2a.Message:
    return a2a.Message(message_id=message_id, role=a2a.Role.ROLE_USER, parts=content)
