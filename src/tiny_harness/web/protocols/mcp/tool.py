"""The agent as a tool: what the calling model is told of it, and what a call sends and returns."""

import base64
import json
import shlex

import mcp_types as types
from a2a import types as a2a
from pydantic import BaseModel, ConfigDict, Field

from tiny_harness.agent.builtins import peer_tool_name
from tiny_harness.chat_service import Pause, Sent
from tiny_harness.config import Settings
from tiny_harness.task.requests import Request
from tiny_harness.task.states import State
from tiny_harness.task.task import Task
from tiny_harness.task.transcript import JsonObject
from tiny_harness.web.limits import Refusal
from tiny_harness.web.protocols.common import Asked, Exchange, checked_id
from tiny_harness.web.protocols.files import artifacts, is_picture, links
from tiny_harness.web.protocols.mcp.elicitation import question_text, take_answer

_MAX_PICTURE_BYTES = 4 * 1024 * 1024
"""Of one result. The others are only linked."""


class _Arguments(BaseModel):
    model_config = ConfigDict(title="Ask", extra="forbid")

    request: str = Field(description="What you want, with every fact that the agent needs.")
    conversation: str | None = Field(None, description="To go on from an earlier call: the id in its result.")


def describe(settings: Settings) -> types.Tool:
    skills = [f"- {skill.name}: {skill.description}" for skill in settings.card.skills]
    return types.Tool(
        name=peer_tool_name(settings.agent.id),
        title=settings.name,
        description="\n".join([settings.description, *skills]),
        input_schema=_Arguments.model_json_schema(),
    )


class Call:
    task: Task

    def __init__(self, exchange: Exchange, *, elicits: bool) -> None:
        self._exchange, self._elicits = exchange, elicits
        self._conversation = self._notice = ""
        self._elicited: str | None = None

    async def begin(self, message_id: str, params: types.CallToolRequestParams) -> None:
        if params.request_state is None:
            sent = await self._send(message_id, _Arguments.model_validate(params.arguments or {}))
        else:
            asked, answer = Asked.parse(params.request_state), params.input_responses or {}
            given = answer.get(params.request_state)
            form = given if isinstance(given, types.ElicitResult) else types.ElicitResult(action="cancel")
            sent, self._elicited = await take_answer(self._exchange, asked, form), asked.request_id
        self.task, self._notice, self._conversation = sent.task, sent.notice, sent.task.context_id

    def to_elicit(self, pause: Pause) -> Request | None:
        """The request to put to the person. One call puts each only once."""
        request = pause.status.request
        if not (request and self._elicits) or request.request_id == self._elicited:
            return None
        self._elicited = request.request_id
        return request

    async def result(self, pause: Pause) -> types.CallToolResult:
        status = pause.status
        text = self._unanswered(status.request) if status.request else status.text
        fields: JsonObject = {"state": status.state.value, "task": pause.task.id}
        is_error = status.state.terminal and status.state is not State.COMPLETED
        if status.is_data:
            fields["data"] = json.loads(status.text)
        if files := links(self._exchange.caller, pause):
            fields["files"] = files
        result = self._result(f"{self._notice} {text}".strip(), fields, is_error=is_error)
        result.content += [types.TextContent(text=files), *await self._pictures(pause)] if files else []
        return result

    def failure(self, refusal: Refusal) -> types.CallToolResult:
        return self._result(refusal.message, {}, is_error=True)

    async def _send(self, message_id: str, arguments: _Arguments) -> Sent:
        exchange, content = self._exchange, [a2a.Part(text=arguments.request)]
        context_id = checked_id("conversation", arguments.conversation or "")
        task = await exchange.chat.latest(context_id) if context_id else None
        request = task.status.request if task else None
        # These words are a model's. They may carry the person's answer to a question, and never an approval.
        if task and request and request.type == "question" and not self._elicits:
            return await exchange.respond(message_id, content, task, request.request_id)
        return await exchange.send(message_id, content, context_id, task)

    async def _pictures(self, pause: Pause) -> list[types.ImageContent]:
        caller, room, pictures = self._exchange.caller, _MAX_PICTURE_BYTES, list[types.ImageContent]()
        for file in artifacts(pause):
            if is_picture(file) and file.size <= room:
                room -= file.size
                _, pieces = await caller.agent.tasks.file(caller.participant, pause.task.id, file.id)
                data = base64.b64encode(b"".join([piece async for piece in pieces])).decode()
                pictures.append(types.ImageContent(data=data, mime_type=file.media_type))
        return pictures

    def _unanswered(self, request: Request) -> str:
        asks = question_text(request)
        if self._elicits:
            return (
                f"The user has not answered this: {asks}\nCall again in this conversation to ask them again."
            )
        if request.type == "question":
            return f"The agent asks: {asks}\nPut that to the user, then call again with their answer."
        settings, participant = self._exchange.settings, self._exchange.caller.participant
        command = ["tiny-harness", "send", self._exchange.caller.agent.tasks.url]
        command += ["--participant", participant.id] if participant else []
        command += ["--task", self.task.id, "--request", request.request_id]
        return (
            f"This needs the user's approval, which you cannot give: {asks}\n"
            f"Tell them to answer it themselves: in the console of {settings.name}, or by running this with "
            f"yes or no at its end.\n{shlex.join(command)}"
        )

    def _result(self, text: str, fields: JsonObject, *, is_error: bool) -> types.CallToolResult:
        """Some clients show their model only the content, and some only the structured form."""
        content: list[types.ContentBlock] = [types.TextContent(text=text)]
        if self._conversation:
            content.append(types.TextContent(text=f"[conversation: {self._conversation}]"))
            fields = {**fields, "conversation": self._conversation}
        return types.CallToolResult(
            content=content, structured_content={"text": text, **fields}, is_error=is_error
        )
