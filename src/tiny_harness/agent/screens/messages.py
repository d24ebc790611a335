"""What `on_message` makes of a message or a decision, before any of it is stored."""

import json

from pydantic import JsonValue

from tiny_harness.agent.screens.files import screened_file
from tiny_harness.agent.screens.screen import Refused, Screening
from tiny_harness.task.approvals import MAX_REASON, Decision
from tiny_harness.task.decisions import verdict_of
from tiny_harness.task.requests import Incoming, as_shown, objects_in
from tiny_harness.task.task import Task
from tiny_harness.task.transcript import JsonObject

_IDS = ("messageId", "contextId", "taskId", "role")
_REPLY_KEYS = ("request_id", "approved", "text", "original_parts")
_OWN_METADATA = "tiny-harness/"
_REFUSED = "[This message was refused.]"


async def screened_message(screening: Screening, message: Incoming, task: Task | None = None) -> Incoming:
    """`task` is the one that it replies to, with all its calls. Raises Refused."""
    reply = message.reply and await _reply(screening, message.reply, task)
    parts: list[JsonValue] = []
    texts, beside = list[str](), list[str]()
    every = objects_in(message.original.get("parts"))
    first_file = len(every) - len(message.files)  # The history lists them last.
    for sent in every[:first_file]:
        is_reply = reply is not None and sent.get("data") == message.reply
        if reply and not message.beside and "text" in sent:  # Another protocol's form, written out.
            part: JsonObject = {"text": await screening.json(str(sent["text"]))}
        else:
            part = await _part(screening, sent, reply if is_reply else None)
        parts.append(part)
        texts.append(json.dumps(part["data"], ensure_ascii=False) if "data" in part else str(part["text"]))
        beside += [] if is_reply else texts[-1:]
    files = tuple([await screened_file(screening.text, file) for file in message.files])
    for sent, file in zip(every[first_file:], files, strict=True):
        parts.append({**sent, "filename": file.name, "url": file.url or ""})
    if not ((text := "\n".join(texts)).strip() or files):
        raise Refused("Nothing is left of the message after its check.")
    original: JsonObject = {**await _envelope(screening, message.original), "parts": parts}
    return Incoming(
        text, original, reply, "\n".join(beside) if message.beside else "", files, unscreened=message
    )


def refused_message(message: Incoming) -> Incoming:
    """What the history keeps in its place."""
    ids = {name: value for name, value in message.original.items() if name in _IDS}
    return Incoming(_REFUSED, {**ids, "parts": [{"text": _REFUSED}]})


async def screened_decision(screening: Screening, decision: Decision, shown: JsonObject) -> Decision:
    """An edit is never rewritten, as what runs must be what the approver wrote. Raises Refused."""
    edits = [value for name, value in (decision.arguments or {}).items() if value != shown.get(name)]
    if await screening.data(edits) != edits:
        raise Refused("The edit has text that this agent does not take.")
    text = decision.text and (await screening.text(decision.text))[:MAX_REASON]
    return decision.model_copy(update={"text": text})


async def _envelope(screening: Screening, original: JsonObject) -> JsonObject:
    """Our own metadata has been read by now. It holds ids and URLs, which a screen might refuse."""
    kept = {name: value for name, value in original.items() if name != "parts"}
    if isinstance(metadata := kept.get("metadata"), dict):
        kept["metadata"] = {k: v for k, v in metadata.items() if not k.startswith(_OWN_METADATA)}
    return {name: value if name in _IDS else await screening.data(value) for name, value in kept.items()}


async def _part(screening: Screening, part: JsonObject, reply: JsonObject | None) -> JsonObject:
    screened: JsonObject = {}
    for name, value in part.items():
        if name == "text":
            screened[name] = await screening.text(str(value))
        elif name == "data" and reply is not None:
            screened[name] = reply
        else:
            screened[name] = value if name == "mediaType" else await screening.data(value)
    return screened


async def _reply(screening: Screening, reply: JsonObject, task: Task | None) -> JsonObject:
    """What it repeats of our request stays as it is, so that it still counts for that request."""
    shown = as_shown(task.status.request) if task and task.status.request else {}
    if task and verdict_of(task, str(reply["request_id"])):
        shown["request_id"] = reply["request_id"]
    screened: JsonObject = {}
    for name, value in reply.items():
        if name in shown and value == shown[name]:
            screened[name] = value
        elif name == "text" and isinstance(value, str):
            screened[name] = await screening.text(value)
        else:
            key = name if name in _REPLY_KEYS else await screening.text(name, "field")
            screened[key] = await screening.data(value)
    return screened
