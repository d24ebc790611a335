"""A task's text as chat messages. The event log replaces text freely, and a chat can only add to it."""

from dataclasses import dataclass

from tiny_harness.task.events import TextStreamed


@dataclass(frozen=True)
class Words:
    """More text for the open message, or the start of a new one."""

    text: str


@dataclass(frozen=True)
class MessageEnd:
    is_withdrawn: bool
    """The model was interrupted, and did not say the same again."""


class Speech:
    def __init__(self) -> None:
        self._text = ""
        self._sent = ""
        """Of the open message."""

    def stream(self, event: TextStreamed) -> list[Words | MessageEnd]:
        """Text that is written again is held back for as long as it repeats what was sent."""
        self._text = ((self._text if event.append else "") + event.text).lstrip()
        return [] if self._sent.startswith(self._text) else self._reach(self._text)

    def finish(self, text: str) -> list[Words | MessageEnd]:
        """End the open message, now that its whole text is known."""
        parts = [] if self._sent.strip() == text.strip() else self._reach(text.lstrip())
        parts += [MessageEnd(is_withdrawn=False)] if self._sent else []
        self._text = self._sent = ""
        return parts

    def _reach(self, text: str) -> list[Words | MessageEnd]:
        sent, self._sent = self._sent, text
        if text.startswith(sent):
            return [Words(text[len(sent) :])]
        return [MessageEnd(is_withdrawn=True), *([Words(text)] if text else [])]
