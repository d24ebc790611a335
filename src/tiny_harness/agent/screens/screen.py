"""Running the hooks of one direction over a text, or over each key and value of some data."""

import copy
import json
import traceback
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Literal

import anyio
from pydantic import JsonValue
from pydantic_core import from_json

from tiny_harness.concurrency import FairSlots, OutOfTime, Threads
from tiny_harness.task.people import Participant
from tiny_harness.telemetry.logs import get_logger

log = get_logger(__name__)

Kind = Literal["text", "field", "approval"]

MAX_PIECES = 10_000
WITHHELD = "[withheld]"
_AT_ONCE = 32
_MAX_REASON = 2000


@dataclass(frozen=True)
class Said:
    """What a screen is given."""

    text: str
    user: Participant | None
    kind: Kind = "text"
    """`field` is a name, or one key or value of some data. `approval` is one of a call to be approved."""


class Refused(Exception):
    """A screen raises this to let nothing through. The user is told the reason."""

    def __init__(self, reason: str = "") -> None:
        self.reason = (
            str(reason)[:_MAX_REASON].encode(errors="replace").decode().strip() or "That is not allowed."
        )
        super().__init__(self.reason)


Hook = Callable[[Said], str | Awaitable[str | None] | None]


class Screen:
    def __init__(self, hooks: Sequence[tuple[str, Hook]], subject: str, seconds: float) -> None:
        """Each hook comes with its plugin's name. `subject` is what they check, such as "The message"."""
        self._hooks, self.subject, self.seconds = hooks, subject, seconds
        self._slots, self._threads = FairSlots(_AT_ONCE), Threads(_AT_ONCE, seconds)

    async def passed(self, said: Said) -> str:
        """The text after all the hooks. Every failure is a Refused."""
        text = said.text
        async with self._slots.one_for(said.user.id if said.user else ""):
            for name, hook in self._hooks:
                text = await self._run(name, hook, Said(text, copy.deepcopy(said.user), said.kind))
        return text

    def failure(self) -> Refused:
        return Refused(f"{self.subject} could not be checked, so it was not let through.")

    async def _run(self, name: str, hook: Hook, said: Said) -> str:
        try:
            result = await self._threads.run(partial(hook, said))
            if result is None:
                return said.text
            if isinstance(result, str):
                return result.encode().decode()  # Half of a surrogate pair could not be stored.
            problem = f"returned a {type(result).__name__}. It must return text or None"
        except Refused:
            raise
        except OutOfTime:
            problem = f"gave no answer within {self.seconds:g} s, which is [tools] timeout"
        except (Exception, SystemExit) as error:
            # Its message may quote the text, so only its type and place are told.
            frame = traceback.extract_tb(error.__traceback__)[-1]
            problem = f"raised {type(error).__name__} at {frame.filename}, line {frame.lineno}"
        log.error("a screen of plugin %s %s.", name, problem)
        raise self.failure()


class Screening:
    """A screen at work on one message or reply. All its pieces share one limit of number and of time."""

    def __init__(
        self, screen: Screen, user: Participant | None, known: dict[tuple[Kind, str], str] | None = None
    ) -> None:
        """`known` has what was screened before, and gains the rest."""
        self._screen, self._user, self._known = screen, user, {} if known is None else known
        self._room, self._deadline = MAX_PIECES, anyio.current_time() + screen.seconds

    async def text(self, text: str, kind: Kind = "text") -> str:
        """Raises Refused."""
        if not text.strip():
            return text
        if (kind, text) not in self._known:
            with anyio.move_on_at(self._deadline) as limit:
                self._known[kind, text] = await self._screen.passed(Said(text, self._user, kind))
            if limit.cancelled_caught:
                log.error("the screens took over %g s, which is [tools] timeout.", self._screen.seconds)
                raise self._screen.failure()
        return self._known[kind, text]

    async def or_withheld(self, text: str, kind: Kind = "text") -> str:
        """For a text that the task can go on without."""
        try:
            return await self.text(text, kind)
        except Refused:
            return WITHHELD

    async def data(self, value: JsonValue, kind: Kind = "field") -> JsonValue:
        """Piece by piece, because JSON's escapes would hide text from a screen. Raises Refused."""
        pieces = [*islice(_pieces(value), self._room + 1)]
        if len(pieces) > self._room:
            raise Refused(
                f"{self._screen.subject} has over {MAX_PIECES:,} keys and values, which is too many to check."
            )
        self._room -= len(pieces)
        return _rewritten(value, {piece: await self.text(piece, kind) for piece in pieces})

    async def json(self, text: str) -> str:
        """Text that should be JSON. If it is not, it is screened as words. Raises Refused."""
        try:
            value = from_json(text, allow_inf_nan=False)
        except (ValueError, TypeError):
            return await self.text(text)
        screened = await self.data(value)
        return text if screened == value else json.dumps(screened, ensure_ascii=False)

    async def lets_through(self, value: JsonValue, kind: Kind) -> bool:
        """For what must be shown exactly as it is, or not at all."""
        try:
            return await self.data(value, kind) == value
        except Refused:
            return False


def _pieces(value: JsonValue) -> Iterator[str]:
    match value:
        case dict():
            for key, item in value.items():
                yield key
                yield from _pieces(item)
        case list():
            for item in value:
                yield from _pieces(item)
        case _:
            yield _as_text(value)


def _rewritten(value: JsonValue, texts: Mapping[str, str]) -> JsonValue:
    match value:
        case dict():
            return {texts[key]: _rewritten(item, texts) for key, item in value.items()}
        case list():
            return [_rewritten(item, texts) for item in value]
        case _:
            text = _as_text(value)
            return value if texts[text] == text else texts[text]


def _as_text(value: str | float | None) -> str:
    """A card number may come as a number, and a long one as a float."""
    if value is None or isinstance(value, bool):
        return ""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)
