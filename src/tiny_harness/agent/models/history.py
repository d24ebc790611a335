"""Makes a transcript valid for any provider, whichever model wrote it.

Reasoning goes back only to the model that produced it. Each reply's opaque data is stored with a seal: a
checksum of the model's name and, where the API checks that too, of everything that came before the reply.
"""

import re
import weakref
from collections.abc import Sequence
from copy import copy
from typing import NamedTuple, Self
from zlib import crc32

from pydantic_core import to_json

from tiny_harness.agent.models.files import files_of, shown
from tiny_harness.agent.models.json_fields import object_in
from tiny_harness.agent.models.protocol import ModelRequest
from tiny_harness.agent.models.quirks import WITHOUT_REASONING, Quirk
from tiny_harness.task.files import Attachment
from tiny_harness.task.transcript import JsonObject, Message, Reply, ToolCall, ToolResult, UserMessage

_BLANK = "(empty)"
_INTERRUPTED = "[A new message arrived before I could go on.]"
_SHORT_ID = re.compile(r"[A-Za-z0-9]{9}")
"""The one form that every provider takes."""
_USUAL_ID = re.compile(r"[A-Za-z0-9_-]{1,40}")
_FILLED_IN_ID = re.compile(r"call_.{8}_\d+")
"""What a task gives to a call that came without an id."""
_NOT_IN_NAME = re.compile(r"[^A-Za-z0-9_-]")


class PastCall(NamedTuple):
    id: str
    name: str
    arguments: str
    parsed: JsonObject
    opaque: JsonObject
    result: str
    failed: bool
    files: list[Attachment]


class UserTurn(NamedTuple):
    """It is never blank, and two never follow each other."""

    text: str
    files: list[Attachment]


class ModelTurn(NamedTuple):
    text: str
    calls: list[PastCall]
    kept: JsonObject
    """What this API attached to the reply and can still take back."""


PromptTurn = UserTurn | ModelTurn


class History:
    def __init__(self, request: ModelRequest, *, api: str, model: str, binds_prefix: bool, quirks: Quirk):
        """It is empty until `extended` gives it the request's messages."""
        self.turns: list[PromptTurn] = []
        self._api = api
        self._binds_prefix = binds_prefix
        self._quirks = quirks
        self._ids: set[str] = set()
        self._seal = crc32(model.encode())
        if binds_prefix:
            self._seal = crc32(to_json([request.instructions, list(request.tools)]), self._seal)
        self.form = (self._seal, model, quirks)
        """Two histories of one form make the same turns of the same messages."""

    def extended(self, messages: Sequence[Message]) -> Self:
        longer = copy(self)
        longer.turns, longer._ids = [*self.turns], {*self._ids}
        longer._add(messages)
        return longer

    def seal(self, opaque: JsonObject | None) -> JsonObject:
        """The stored form of the next reply's opaque data."""
        return {self._api: {**(opaque or {}), "seal": self._seal}}

    def _add(self, messages: Sequence[Message]) -> None:
        for index, message in enumerate(messages):
            if isinstance(message, UserMessage):
                self._add_user(*_shown(message))
            elif isinstance(message, Reply) and (message.calls or message.text.strip()):
                following = messages[index + 1 : index + 1 + len(message.calls)]
                results = [result for result in following if isinstance(result, ToolResult)]
                self._add_reply(message, results, self._unseal(message))
            if self._binds_prefix:
                calls = message.calls if isinstance(message, Reply) else ()
                content = [message.text, *((call.id, call.name, call.arguments) for call in calls)]
                content += [(file.id, file.name, str(file.data is None)) for file in files_of(message)]
                self._seal = crc32(to_json(content), self._seal)

    def _unseal(self, reply: Reply) -> JsonObject | None:
        kept = (reply.opaque or {}).get(self._api)
        if not isinstance(kept, dict) or kept.get("seal") != self._seal:
            return None
        return {key: value for key, value in kept.items() if key != "seal"}

    def _add_user(self, text: str, files: list[Attachment]) -> None:
        # Chat templates of local models insist on alternating roles.
        previous = self.turns[-1] if self.turns else None
        if isinstance(previous, UserTurn):
            self.turns[-1] = UserTurn(f"{previous.text}\n\n{text}", previous.files + files)
            return
        if previous and previous.calls and Quirk.NO_USER_AFTER_TOOL in self._quirks:
            self.turns.append(ModelTurn(_INTERRUPTED, [], {}))
        self.turns.append(UserTurn(text, files))

    def _add_reply(self, reply: Reply, results: list[ToolResult], kept: JsonObject | None) -> None:
        native = kept is not None
        with_reasoning = native and not self._quirks & WITHOUT_REASONING
        calls: list[PastCall] = []
        for call, result in zip(reply.calls, results, strict=True):
            # A model may make up a name or break off its JSON. The result says so; the API would refuse it.
            parsed = object_in(call.arguments) or {}
            said, files = _shown(result)
            calls.append(
                PastCall(
                    id=self._id_for(call, native=native),
                    name=_NOT_IN_NAME.sub("_", call.name)[:64] or "unnamed",
                    arguments=call.arguments if parsed else "{}",
                    parsed=parsed,
                    opaque=call.opaque if call.opaque and with_reasoning else {},
                    result=said,
                    failed=result.outcome != "ok",
                    files=files,
                )
            )
        text = reply.text if reply.text.strip() else ""
        self.turns.append(ModelTurn(text, calls, kept if kept and with_reasoning else {}))

    def _id_for(self, call: ToolCall, *, native: bool) -> str:
        """A model gets its own ids back, as some read meaning into them. Any other id is made short."""
        if Quirk.SHORT_CALL_IDS in self._quirks:
            usable = _SHORT_ID.fullmatch(call.id)
        elif self._binds_prefix:  # A change of id would void the reasoning that came after it.
            usable = native or _USUAL_ID.fullmatch(call.id)
        else:
            usable = (native and not _FILLED_IN_ID.fullmatch(call.id)) or _SHORT_ID.fullmatch(call.id)
        call_id, number = call.id if usable else "", len(self._ids)
        while not call_id or call_id in self._ids:
            call_id, number = f"call{number:05}", number + 1
        self._ids.add(call_id)
        return call_id


def _shown(message: UserMessage | ToolResult) -> tuple[str, list[Attachment]]:
    text, files = shown(message)
    return text if text.strip() else _BLANK, files


class Histories:
    """Each step sends the last step's messages again, so the last step's history is kept and extended.

    It is kept for as long as its first message is in memory, which is while the task has a runner.
    """

    def __init__(self) -> None:
        self._last: dict[int, tuple[History, list[Message]]] = {}

    def filled(self, empty: History, messages: Sequence[Message]) -> History:
        if any(map(files_of, messages)):  # Their bytes must not stay in memory between steps.
            return empty.extended(messages)
        first, *rest = messages
        if id(first) not in self._last:
            weakref.finalize(first, self._last.pop, id(first), None)
        last, known = self._last.get(id(first), (None, rest))
        if last and last.form == empty.form and rest[: len(known)] == known:
            history = last.extended(rest[len(known) :])
        else:
            history = empty.extended(messages)
        self._last[id(first)] = history, rest
        return history
