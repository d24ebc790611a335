"""A question to the task's reporter."""

from tiny_harness.calls.approval import request_id, response_to
from tiny_harness.calls.context import Ask, CallContext, Done
from tiny_harness.task.requests import Request
from tiny_harness.task.transcript import JsonObject


def ask_participant(call: CallContext, arguments: JsonObject) -> Ask | Done:
    question, options = str(arguments["question"]), arguments.get("options")
    choices = tuple(map(str, options)) if isinstance(options, list) else ()
    request = Request("question", call.task.agent, question, request_id(call, question), choices)
    response = response_to(call, request)
    return Done("ok", response.text, files=response.files or ()) if response else Ask(request)
