"""What `on_answer` makes of a model's reply, before any of it is stored."""

import json
from collections.abc import Sequence
from dataclasses import replace

from pydantic import JsonValue

from tiny_harness.agent.answer_type import unfenced
from tiny_harness.agent.models.protocol import ToolSpec
from tiny_harness.agent.models.retelling import retold
from tiny_harness.agent.screens.screen import WITHHELD, Screening
from tiny_harness.agent.tools.arguments import read_arguments
from tiny_harness.agent.tools.tool import ToolError
from tiny_harness.task.transcript import Reply, ToolCall

_SPOKEN_ARGUMENTS = ("question", "options", "steps", "name", "reason")
"""Those of the built-in tools that the user is shown."""


async def screened_reply(
    screening: Screening,
    reply: Reply,
    offered: Sequence[ToolSpec],
    built_in: Sequence[ToolSpec],
    *,
    is_data: bool,
) -> Reply:
    """Raises Refused. The arguments of other tools are left as they are, since those must run."""
    text = await (screening.json(unfenced(reply.text)) if is_data else screening.text(reply.text))
    calls: list[ToolCall] = []
    for call in reply.calls:
        if any(call.name == tool.name for tool in built_in):
            calls.append(await _built_in_call(screening, call))
        elif any(call.name == tool.name for tool in offered):
            calls.append(call)
        else:  # The timeline shows a name that the model made up.
            calls.append(replace(call, name=await screening.text(call.name, "field")))
    if (text, calls) == (reply.text, [*reply.calls]):
        return reply
    return retold(reply, text, tuple(calls))


async def _built_in_call(screening: Screening, call: ToolCall) -> ToolCall:
    try:
        arguments = read_arguments(call.arguments)
    except ToolError:  # It cannot run, and its words cannot be told apart.
        return replace(call, arguments=WITHHELD)
    screened = await _spoken(screening, arguments)
    return (
        call if screened == arguments else replace(call, arguments=json.dumps(screened, ensure_ascii=False))
    )


async def _spoken(screening: Screening, value: JsonValue) -> JsonValue:
    match value:
        case str():
            return await screening.text(value)
        case list():
            return [await _spoken(screening, item) for item in value]
        case dict():
            spoken = (name for name in value if name in _SPOKEN_ARGUMENTS)
            return value | {name: await _spoken(screening, value[name]) for name in spoken}
        case _:
            return value
