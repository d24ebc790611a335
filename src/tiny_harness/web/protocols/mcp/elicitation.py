"""A task's request as a form for the person at an MCP client. The client's model cannot fill one in."""

from uuid import uuid4

import mcp_types as types
from a2a import types as a2a
from pydantic import TypeAdapter

from tiny_harness.agent.screens.screen import Refused
from tiny_harness.chat_service import Sent
from tiny_harness.task.requests import Request
from tiny_harness.task.transcript import JsonObject
from tiny_harness.web.protocols.common import DECLINED, Asked, Exchange, reply_schema

_FORM = TypeAdapter(JsonObject)


def elicitation(request: Request) -> types.ElicitRequestFormParams:
    return types.ElicitRequestFormParams(
        message=question_text(request), requested_schema=reply_schema(request)
    )


def question_text(request: Request) -> str:
    return request.text + (f" ({' / '.join(request.options)})" if request.options else "")


async def take_answer(exchange: Exchange, asked: Asked, answer: types.ElicitResult) -> Sent:
    task = await exchange.task_of(asked)
    notice = ""
    if answer.action != "cancel":
        form = DECLINED if answer.action == "decline" else _FORM.validate_python(answer.content or {})
        try:
            return await exchange.respond(str(uuid4()), form, task, asked.request_id)
        except Refused as refusal:
            notice = refusal.reason
    # This decides nothing. The task shows its request again, which ends the call that waits for the form.
    unanswered = [a2a.Part(text="[The user's form gave no answer.]")]
    return Sent((await exchange.respond(str(uuid4()), unanswered, task, "")).task, notice)
