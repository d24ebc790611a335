"""What an operator's requests may say."""

from typing import Annotated

from pydantic import BeforeValidator, Field, StrictBool

from tiny_harness.config.values import ParticipantId, Seconds
from tiny_harness.store.search import Place, Wanted
from tiny_harness.task.states import State, state_value
from tiny_harness.task.transcript import Trouble
from tiny_harness.task.troubles import Wait
from tiny_harness.web.inputs import Input

MAX_PAGE = 500

_Duration = Annotated[Seconds, BeforeValidator(lambda text: f"{text}s" if text.isdigit() else text)]


class AtAgent(Input):
    agent: str | None = None


class Counting(AtAgent):
    user: ParticipantId | None = None
    since: _Duration | None = None


class Listing(Counting):
    state: Annotated[State, BeforeValidator(state_value)] | None = None
    outcome: Trouble | None = None
    waiting: Wait | None = None
    older_than: _Duration | None = None
    limit: Annotated[int, Field(ge=1, le=MAX_PAGE)] = 50
    after: Annotated[str, Field(pattern=r"^[0-9]{1,18}_[0-9a-f-]{1,36}$")] | None = None

    @property
    def wanted(self) -> Wanted:
        return Wanted(self.user, self.state, self.outcome, self.waiting, self.since, self.older_than)

    @property
    def place(self) -> Place | None:
        at, _, task_id = (self.after or "").partition("_")
        return Place(int(at), task_id) if self.after else None


class Showing(AtAgent):
    tree: bool = False


class Settlement(Input):
    happened: StrictBool
    result: str = ""


class Erasing(Input):
    user: ParticipantId
    tasks: list[str] = Field(default=[], max_length=MAX_PAGE)
    yes: StrictBool = False
