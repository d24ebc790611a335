"""Messages as a span records them."""

import json
from collections.abc import Sequence
from contextlib import suppress

from pydantic import JsonValue
from pydantic_core import from_json

from tiny_harness.agent.models.files import files_of
from tiny_harness.agent.tools.results import capped
from tiny_harness.task.transcript import JsonObject, Message, Reply, ToolResult, UserMessage
from tiny_harness.telemetry.spans import MAX_CONTENT


def as_json(messages: Sequence[Message]) -> str:
    """The newest messages that fit on a span, in the schema of OpenTelemetry's GenAI conventions."""
    kept: list[str] = []
    room = MAX_CONTENT
    for message in reversed(messages):
        kept.append(json.dumps(_as_parts(message, room), ensure_ascii=False))
        if (room := room - len(kept[-1])) <= 0:
            break
    return f"[{', '.join(reversed(kept))}]"


def _as_parts(message: Message, room: int) -> JsonObject:
    if isinstance(message, Reply):
        room //= len(message.calls) + 1
    text = capped("\n".join([message.text, *(file.label for file in files_of(message))]), room)
    if isinstance(message, ToolResult):
        result: JsonObject = {"type": "tool_call_response", "id": message.call_id, "response": text}
        return {"role": "tool", "parts": [result]}
    parts: list[JsonValue] = [{"type": "text", "content": text}] if text else []
    if isinstance(message, UserMessage):
        return {"role": "user", "parts": parts}
    for call in message.calls:
        arguments: JsonValue = capped(call.arguments, room)
        with suppress(ValueError):
            arguments = from_json(arguments, allow_inf_nan=False)
        parts.append({"type": "tool_call", "id": call.id, "name": call.name, "arguments": arguments})
    done = "tool_call" if message.calls else "stop"
    reason = {"done": done, "cut_off": "length", "refused": "content_filter"}[message.stop]
    return {"role": "assistant", "parts": parts, "finish_reason": reason}
