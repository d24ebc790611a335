"""Questions and approvals, and what counts as a response to one."""

import json
import re
from dataclasses import asdict, replace
from typing import Literal

from pydantic import JsonValue
from pydantic.dataclasses import dataclass

from tiny_harness.json_size import depth, punctuation
from tiny_harness.task.files import Attachment
from tiny_harness.task.numbers import quote_large_numbers
from tiny_harness.task.transcript import JsonObject

Verdict = Literal["approved", "denied", "answered", "expired", "withdrawn"]
MAX_NESTING = 30
"""Of an approval's arguments. Protobuf could not carry a task whose request nests deeper."""
NO_REQUEST: JsonObject = {"request_id": ""}
"""The data of a message whose sender was shown no request. It cannot count for one that has come up since."""
UNKNOWN_REQUEST: JsonObject = {"request_id": "none"}
"""Like NO_REQUEST, but if a request is showing the message is dropped, and not kept for the model."""

_APPROVE = "Approve the call "
_YES = re.compile(r"(y|yes|(yes,? )?(i )?approved?|yes,? please)[.!]*", re.IGNORECASE)
_NO = re.compile(
    r"(no(?! (problem|worries|idea))|nope|n$|deny|denied|reject(ed)?|declined?)\b", re.IGNORECASE
)
# Python counts these fillers, joiners and variation selectors as printable, but they show nothing.
_BLANK = re.compile(
    "[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0f\uffa0\U000e0100-\U000e01ef]"
)


@dataclass(frozen=True)
class Request:
    """What a task needs from its reporter. It crosses any number of hops unchanged."""

    type: Literal["question", "approval"]
    asked_by: str
    text: str
    request_id: str
    options: tuple[str, ...] = ()
    tool: str | None = None
    arguments: JsonObject | None = None


@dataclass(frozen=True)
class Response:
    text: str = ""
    approved: bool | None = None
    request_id: str | None = None
    original_parts: tuple[JsonObject, ...] | None = None
    """Of an answer that holds data. A peer that is not ours gets them unchanged."""
    files: tuple[Attachment, ...] | None = None

    @property
    def verdict(self) -> Verdict:
        return "answered" if self.approved is None else "approved" if self.approved else "denied"


@dataclass(frozen=True)
class Incoming:
    """A message from the reporter."""

    text: str
    """All of it, as a model reads it."""
    original: JsonObject
    """The message as the task's history keeps it."""
    reply: JsonObject | None = None
    """Its data, if that has a `request_id`."""
    beside: str = ""
    """What else it says, if it has such data."""
    files: tuple[Attachment, ...] = ()
    unscreened: "Incoming | None" = None
    """The message as it was sent, if it has passed a screen. It is never stored."""


def approval_text(tool: str, arguments: JsonObject) -> str:
    """Whoever approves must see all that will run, so invisible characters are spelled out."""
    call = f"{tool} {json.dumps(arguments, ensure_ascii=False, sort_keys=True)}"
    return f"{_APPROVE}{spelled_out(call)}? Reply yes or no."


def warning_of(request: Request) -> str:
    """What an approval says besides its call."""
    return request.text.partition(_APPROVE)[0].strip() if request.type == "approval" else ""


def spelled_out(text: str) -> str:
    """`text` on one line, with each invisible character as its JSON escape."""
    return "".join(c if c.isprintable() and not _BLANK.match(c) else json.dumps(c)[1:-1] for c in text)


def nests_too_deep(arguments: JsonValue) -> bool:
    return depth(punctuation(json.dumps(arguments).encode())) > MAX_NESTING


def read_words(request: Request, text: str) -> Response | None:
    """The response that these words give, or None if the request must be put again."""
    text = text.strip()
    if request.type == "question":
        return Response(text, request_id=request.request_id) if text else None
    approved = _yes_or_no(text)
    return None if approved is None else Response(text, approved, request.request_id)


def read_reply(request: Request, message: Incoming) -> Response | None:
    """The response that a message gives. A no is easy to give, and a yes only with nothing added to it."""
    response = _read_text_and_data(request, message)
    if not message.files or (message.reply and message.reply["request_id"] != request.request_id):
        return response
    if request.type == "approval":
        return response if response and not response.approved else None
    return replace(response or Response(request_id=request.request_id), files=message.files)


def _read_text_and_data(request: Request, message: Incoming) -> Response | None:
    if message.reply is None:
        return _with_data(read_words(request, message.text), objects_in(message.original.get("parts")))
    if message.reply["request_id"] != request.request_id:
        return None
    # A client may send the request back with its answer added. Only what differs from it is said.
    known = as_shown(request)
    said = {name: value for name, value in message.reply.items() if value not in (None, known.get(name))}
    said.pop("asked_by", None)  # It may have been hidden from them.
    approved, text = said.pop("approved", None), said.pop("text", "")
    words = [each.strip() for each in (str(text), message.beside) if each.strip()]
    if request.type == "question":
        parts = objects_in(said.pop("original_parts", None)) or objects_in(message.original.get("parts"))
        if said:
            return _with_data(read_words(request, message.text), parts)
        beside = [part for part in parts if part.get("data") != message.reply]
        return _with_data(read_words(request, "\n".join(words)), beside)
    verdicts = [*map(_yes_or_no, words), *([] if approved is None else [approved])]
    if approved is False or (approved is None and False in verdicts):
        return Response("\n".join(words), False, request.request_id)
    if verdicts and all(verdict is True for verdict in verdicts) and not said:
        return Response(approved=True, request_id=request.request_id)
    return None


def as_shown(request: Request) -> JsonObject:
    """The data that a client was given."""
    arguments = quote_large_numbers(request.arguments)
    return {**asdict(request), "options": [*request.options], "arguments": arguments}


def contradicts(message: Incoming, verdict: Verdict) -> bool:
    """Whether a reply to an approval that is already decided says anything but that decision."""
    request = Request("approval", "", "", str((message.reply or {}).get("request_id")))
    response = read_reply(request, message)
    return verdict in ("approved", "denied") and (response and response.verdict) != verdict


def _with_data(response: Response | None, parts: list[JsonObject]) -> Response | None:
    has_data = any("data" in part for part in parts)
    return replace(response, original_parts=tuple(parts)) if response and has_data else response


def objects_in(values: JsonValue) -> list[JsonObject]:
    return [value for value in values if isinstance(value, dict)] if isinstance(values, list) else []


def _yes_or_no(text: str) -> bool | None:
    return False if _NO.match(text) else True if _YES.fullmatch(text) else None
