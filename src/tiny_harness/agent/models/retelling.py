"""Changing what a reply says, and keeping its reasoning, which a provider insists on getting back."""

from dataclasses import replace

from pydantic import JsonValue

from tiny_harness.agent.models.json_fields import objects_at
from tiny_harness.task.transcript import JsonObject, Reply, ToolCall


def retold(reply: Reply, text: str, calls: tuple[ToolCall, ...]) -> Reply:
    """No copy of the old words is left among the provider's blocks. Blocks of an unknown form are dropped."""
    opaque: JsonObject = {}
    for api, kept in (reply.opaque or {}).items():
        if api == "messages" and isinstance(kept, dict):
            opaque[api] = {**kept, "content": _blocks(objects_at(kept, "content"), text)}
        elif api == "responses" and isinstance(kept, dict):
            opaque[api] = {**kept, "output": _items(objects_at(kept, "output"), text)}
        elif api == "pydantic_ai" and isinstance(kept, dict):
            opaque[api] = {**kept, "parts": _parts(objects_at(kept, "parts"), text)}
        elif api == "chat_completions":  # It keeps nothing but reasoning.
            opaque[api] = kept
    return replace(reply, text=text, calls=calls, opaque=opaque or None)


def _blocks(blocks: list[JsonObject], text: str) -> list[JsonValue]:
    """All the text takes the place of its first block."""
    new: list[JsonValue] = []
    for block in blocks:
        if "text" not in block:
            new.append(block)
        elif text.strip():
            new.append({"type": "text", "text": text})
            text = ""
    return new


def _parts(parts: list[JsonObject], text: str) -> list[JsonValue]:
    """A text part may carry a signature, so the first keeps all but its words."""
    new: list[JsonValue] = []
    for part in parts:
        if part["part_kind"] != "text":
            new.append({**part, "tool_name": ""} if "tool_name" in part else part)
        elif text.strip():
            new.append({**part, "content": text})
            text = ""
    return new


def _items(items: list[JsonObject], text: str) -> list[JsonValue]:
    """Every item stays, because a reasoning item needs the one that followed it."""
    new: list[JsonValue] = []
    for item in items:
        if item["type"] == "message":
            new.append({**item, "content": [{"type": "output_text", "text": text, "annotations": []}]})
            text = ""
        else:  # A call's name and arguments are filled in when it is sent.
            new.append({name: value for name, value in item.items() if name not in ("name", "arguments")})
    return new
