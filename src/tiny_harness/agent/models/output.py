"""Collects one reply's text as it streams, and bounds all that the reply makes us hold."""

import codecs
import json
from collections.abc import Callable
from typing import Literal

from pydantic import JsonValue

from tiny_harness.task.transcript import Reply, Usage

MAX_EVENT_BYTES = 4 * 2**20
_MAX_KEPT_BYTES = 4 * 2**20
_MAX_CHARACTERS = 1_000_000
_LONG_OPENING = 200
_USUAL_TOKEN = 4
_LONG_TOKEN = 16
"""Characters. No reply averages this, so a server that keeps to the token limit is never cut by us."""

_OPEN, _CLOSE = "<think>", "</think>"


class TooMuch(Exception):
    """The stream went past a bound. The reply ends here."""


class Output:
    def __init__(self, emit: Callable[[str], None], max_tokens: int | None) -> None:
        self.max_tokens = max_tokens
        self.was_given_text = False
        self.thinking = _ThinkTags()
        self._emit = emit
        self._limit = _MAX_CHARACTERS if max_tokens is None else max_tokens * _LONG_TOKEN
        self._characters = self._kept_bytes = 0
        self._pieces: list[str] = []
        # Holds back half a surrogate pair until its other half comes.
        self._whole_characters = codecs.getincrementaldecoder("utf-16-le")("replace")

    @property
    def has_text(self) -> bool:
        return bool(self._pieces)

    @property
    def is_under_way(self) -> bool:
        """Its first text is out, or it opens with so much else that the text is not close."""
        return self.has_text or self._characters > _LONG_OPENING

    def say(self, text: str) -> None:
        """Take a piece of the reply's text."""
        if not text:
            return
        self.was_given_text = True
        room = self._limit - self._characters
        whole = self._whole_characters.decode(text[:room].encode("utf-16-le", "surrogatepass"))
        self._show(self.thinking.visible(whole))
        self.count(text)

    def count(self, text: str) -> str:
        """Count a piece of reasoning or of a call's arguments against the token limit."""
        self._characters += len(text)
        if self._characters > self._limit:
            raise TooMuch
        return text

    def keep(self, value: JsonValue) -> None:
        """Count what the model did not write token by token, such as a signature or a whole item."""
        self._kept_bytes += len(json.dumps(value))
        if self._kept_bytes > _MAX_KEPT_BYTES:
            raise TooMuch

    def finish(self) -> str:
        """The reply's whole text."""
        self._show(self.thinking.rest() + self._whole_characters.decode(b"", final=True))
        return "".join(self._pieces)

    def cut_off(self) -> Reply:
        """The text so far, and no calls. The server's count never came, so the tokens are an estimate."""
        usage = Usage(output_tokens=min(self._characters, self._limit) // _USUAL_TOKEN)
        return Reply(self.finish(), usage=usage, stop="cut_off")

    def _show(self, text: str) -> None:
        if text:
            self._pieces.append(text)
            self._emit(text)


class _ThinkTags:
    """Hides the `<think>…</think>` with which a reply opens when its server does not parse reasoning."""

    def __init__(self) -> None:
        self._place: Literal["before", "inside", "after", "answer"] = "before"
        self._hidden: list[str] = []
        self._unsure: str = ""
        """What may be the start of the tag that comes next."""

    @property
    def hidden(self) -> str:
        """The reasoning as it was written, with its tags. Empty unless they were closed."""
        return "" if self._place == "inside" else "".join(self._hidden)

    def visible(self, text: str) -> str:
        if self._place == "answer":
            return text
        self._hidden.append(text)
        text, self._unsure = self._unsure + text, ""
        if self._place == "before":
            text = text.lstrip()
            if text.startswith(_OPEN):
                self._place = "inside"
            elif _OPEN.startswith(text):
                self._unsure = text
                return ""
            else:
                return self.rest()
        if self._place == "inside":
            if _CLOSE not in text:
                self._unsure = text[-len(_CLOSE) :]
                return ""
            self._place, text = "after", text.partition(_CLOSE)[2]
        if text := text.lstrip():
            self._place, self._hidden[-1] = "answer", self._hidden[-1].removesuffix(text)
        return text

    def rest(self) -> str:
        """What was held back in case a tag followed."""
        if self._place != "before":
            return ""
        self._place, held, self._hidden = "answer", self._hidden, []
        return "".join(held)
