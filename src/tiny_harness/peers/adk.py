"""How an agent on Google's ADK asks for a call to be confirmed, and how it must be answered."""

import json
from collections.abc import Iterable
from typing import NamedTuple

from a2a import types as a2a
from pydantic import JsonValue

from tiny_harness import wire
from tiny_harness.task.requests import approval_text
from tiny_harness.task.transcript import JsonObject

CONFIRM = "adk_request_confirmation"


class Confirmation(NamedTuple):
    id: str
    tool: str
    arguments: JsonObject
    hint: str
    payload: JsonValue
    """Values that the tool proposes. A yes sends them back as they stand."""

    @property
    def text(self) -> str:
        # ADK's default hint tells a programmer how to answer.
        hint = "" if "FunctionResponse" in self.hint else self.hint
        proposal = "" if self.payload is None else f"It proposes {json.dumps(self.payload)}."
        return " ".join(filter(None, [hint, proposal, approval_text(self.tool, self.arguments)]))

    def answer(self, *, approved: bool) -> a2a.Part:
        decision: JsonObject = {"confirmed": approved, "payload": self.payload if approved else None}
        part = wire.data_part({"id": self.id, "name": CONFIRM, "response": decision})
        part.metadata["adk_type"] = "function_response"
        return part


def confirmations(parts: Iterable[a2a.Part]) -> list[Confirmation]:
    """ADK takes the answers to all of these in one message. It drops those that are left out."""
    found: list[Confirmation] = []
    for part in parts:
        match wire.to_json(part).get("data") if part.HasField("data") else None:
            case {
                "name": name,
                "id": str(call_id),
                "args": {"originalFunctionCall": {"name": str(tool)} as call} as asked,
            } if name == CONFIRM:
                arguments, terms = _object(call.get("args")), _object(asked.get("toolConfirmation"))
                hint = str(terms.get("hint") or "")
                found.append(Confirmation(call_id, tool, arguments, hint, terms.get("payload")))
            case _:
                pass
    return found


def _object(value: JsonValue) -> JsonObject:
    return value if isinstance(value, dict) else {}
