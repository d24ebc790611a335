"""Puts tool calls together from a Chat Completions stream, however the server numbers and repeats them."""

import json
from dataclasses import dataclass, field

from tiny_harness.agent.models.json_fields import number_at, object_at, object_in, text_at
from tiny_harness.agent.models.output import Output, TooMuch
from tiny_harness.task.transcript import JsonObject, ToolCall

_MAX_CALLS = 256


@dataclass
class PartialCall:
    index: int
    id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list[str])
    opaque: JsonObject | None = None

    def goes_on_with(self, call_id: str, name: str) -> bool:
        """Some servers put every call at index 0, some give no ids, and some repeat the name each time."""
        if not name or not self.name:
            return True
        if call_id and self.id and call_id != self.id:
            return False
        return name == self.name and (bool(call_id or self.id) or not self._is_whole())

    def finished(self) -> ToolCall:
        return ToolCall(self.name, self._arguments().strip() or "{}", self.id, self.opaque)

    def _is_whole(self) -> bool:
        may_be = bool(self.pieces) and self.pieces[-1].rstrip().endswith("}")
        return may_be and object_in("".join(self.pieces)) is not None

    def _arguments(self) -> str:
        """Some servers open with `{}`, and some send again what they sent before.

        Pieces that disagree stay as they came, so the call fails and the model is told.
        """
        written = "".join(self.pieces)
        if len(self.pieces) < 2 or object_in(written) is not None:
            return written
        *earlier, last = self.pieces[1:] if self.pieces[0] == "{}" else self.pieces
        if object_in(joined := "".join([*earlier, last])) is not None:
            return joined
        whole = object_in(last)
        repeats = all(map(last.startswith, earlier)) or object_in("".join(earlier)) == whole
        return last if whole is not None and repeats else written


def add_fragment(calls: list[PartialCall], fragment: JsonObject, output: Output) -> None:
    function = object_at(fragment, "function")
    index, call_id, name = number_at(fragment, "index"), text_at(fragment, "id"), text_at(function, "name")
    at_index = [call for call in calls if call.index == index]
    same_id = [call for call in at_index if call_id and call.id == call_id]
    if (candidates := same_id or at_index) and candidates[-1].goes_on_with(call_id, name):
        call = candidates[-1]
    elif candidates and candidates[-1].id and not (call_id or candidates[-1].pieces):  # The name, in pieces.
        call = candidates[-1]
        call.name += output.count(name)
    elif len(calls) < _MAX_CALLS:
        calls.append(call := PartialCall(index))
    else:
        raise TooMuch
    if (call_id and not call.id) or (name and not call.name):
        output.keep([call_id, name])
        call.id, call.name = call.id or call_id, call.name or name
    whole = object_at(function, "arguments")
    if piece := json.dumps(whole, ensure_ascii=False) if whole else text_at(function, "arguments"):
        call.pieces.append(output.count(piece))
    if extra := fragment.get("extra_content"):  # Gemini's thought signature
        output.keep(extra)
        call.opaque = {"extra_content": extra}
