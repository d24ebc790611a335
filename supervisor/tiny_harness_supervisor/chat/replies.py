"""What typed text and pressed buttons mean, given the request that is showing. A stray yes means nothing."""

import time
from dataclasses import replace

from tiny_harness.task.requests import Request, Response, read_words

READING_SECONDS = 0.7
"""A yes that comes sooner after its request has come into view was probably meant for something else."""


class NotSent(Exception):
    def __init__(self, message: str, *, was_yes: bool = False) -> None:
        super().__init__(message)
        self.was_yes = was_yes


class Replies:
    def __init__(self) -> None:
        self._showing: Request | None = None
        self._meant_for: Request | None = None
        """What was showing when the text in the input was begun."""
        self._has_draft = False
        self._read_at = 0.0

    def show(self, request: Request | None) -> None:
        if request and request != self._showing:
            self.begin_reading()
        self._showing = request

    def begin_reading(self) -> None:
        self._read_at = time.monotonic() + READING_SECONDS

    def note_draft(self, text: str) -> None:
        if not self._has_draft:
            self._meant_for = self._showing
        self._has_draft = bool(text)

    def typed(self, text: str) -> str | Response:
        """A reply names its request, so it cannot count for one that has replaced it. Raises NotSent."""
        request = self._showing
        response = request and read_words(request, text)
        if text and self._has_draft and self._meant_for != request:
            cause = (
                "That request is no longer open" if self._meant_for else "A request came up while you typed"
            )
            self._meant_for = request
            raise NotSent(f"{cause}, so nothing was sent.", was_yes=bool(response and response.approved))
        if request is None:
            return text
        # Only a plain yes approves. Anything else is the reason for a no.
        approved = False if request.type == "approval" and text else None
        return self._if_read(response or Response(text, approved, request.request_id))

    def pressed(self, choice: Response, text: str) -> Response:
        """`text` is what the input holds. Raises NotSent."""
        said = self._showing and read_words(self._showing, text)
        reason = "" if said and said.approved else text
        if choice.approved and reason:
            raise NotSent("A call is approved as it stands. Clear your text, or deny it with that reason.")
        return self._if_read(replace(choice, text=reason) if choice.approved is False else choice)

    def _if_read(self, response: Response) -> Response:
        if response.approved and time.monotonic() < self._read_at:
            raise NotSent("Nothing was sent. Read this request, then reply.", was_yes=True)
        return response
