"""A task's request as a form for the person at an MCP client. The client's model cannot fill one in."""

from uuid import uuid4

import mcp_types as types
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
    if not (task.status.request and task.status.request.request_id == asked.request_id):
        return Sent(task, notice)
    # An empty form decides nothing. The task shows its request again, which ends the call that waits for it.
    return Sent((await exchange.respond(str(uuid4()), {}, task, asked.request_id)).task, notice)
