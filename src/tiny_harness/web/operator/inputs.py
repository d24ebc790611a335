"""What an operator's requests may say."""

from typing import Annotated, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, StrictBool, ValidationError
from starlette.requests import Request

from tiny_harness.config.values import ParticipantId, Seconds
from tiny_harness.store.search import Place, Wanted
from tiny_harness.task.states import State
from tiny_harness.task.transcript import Trouble
from tiny_harness.task.troubles import Wait
from tiny_harness.web.limits import Refusal

MAX_PAGE = 500

T = TypeVar("T", bound=BaseModel)
_Duration = Annotated[Seconds, BeforeValidator(lambda text: f"{text}s" if text.isdigit() else text)]


class _Input(BaseModel):
    """A misspelled filter must not pass for none."""

    model_config = ConfigDict(extra="forbid")


class AtAgent(_Input):
    agent: str | None = None


class Listing(AtAgent):
    user: ParticipantId | None = None
    state: Annotated[State, BeforeValidator(lambda name: name.upper().replace("-", "_"))] | None = None
    outcome: Trouble | None = None
    waiting: Wait | None = None
    since: _Duration | None = None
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


class Settlement(_Input):
    happened: StrictBool
    result: str = ""


class Erasing(_Input):
    user: ParticipantId
    tasks: Annotated[list[str], Field(max_length=MAX_PAGE)] = []
    yes: StrictBool = False


def from_query(kind: type[T], request: Request) -> T:
    if twice := [name for name in request.query_params if len(request.query_params.getlist(name)) > 1]:
        raise Refusal(400, f"The query has {twice[0]:.100} more than once. Give one value for it.")
    try:
        return kind.model_validate(dict(request.query_params))
    except ValidationError as error:
        raise _refusal(error, "query", kind) from None


async def from_body(kind: type[T], request: Request) -> T:
    try:
        return kind.model_validate_json(await request.body() or b"{}")
    except ValidationError as error:
        raise _refusal(error, "body", kind) from None


def _refusal(error: ValidationError, part: str, kind: type[BaseModel]) -> Refusal:
    first = error.errors()[0]
    place = f"'s {first['loc'][0]!s:.100}" if first["loc"] else ""
    cause = first["msg"].removeprefix("Value error, ").rstrip(".")
    return Refusal(400, f"The {part}{place} is wrong: {cause}. It takes {', '.join(kind.model_fields)}.")
