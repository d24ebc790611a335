"""An approval that this agent asks for: its terms, how an approver is shown it, and their decision."""

import json
import time
from typing import Annotated, Literal

from pydantic import AwareDatetime, BaseModel, ConfigDict, Field, field_validator
from pydantic.dataclasses import dataclass

from tiny_harness.task.files import Attachment
from tiny_harness.task.people import Participant, is_among
from tiny_harness.task.transcript import JsonObject

MAX_REASON = 2000
Channel = Literal["reply", "route", "command", "check", "tool"]
"""How a decision or a settlement reached us."""


@dataclass(frozen=True)
class Terms:
    """What its rule said when the request was made."""

    tool: str
    """The qualified name, so that a yes does not carry over to another tool that takes the short one."""
    rule: str = ""
    """A digest of the rule, to notice an edit of it."""
    by: tuple[str, ...] | None = None
    """None stands for the task's user."""
    editable: tuple[str, ...] = ()
    parameters: JsonObject | None = None
    """The schema for an edit. The process that takes a decision may not have the tool."""
    expires_at: float | None = None
    warning: str = ""
    only_lower: tuple[str, ...] = ()
    files: tuple[Attachment, ...] = ()
    """Those that the arguments name, without their bytes. Whoever may decide may open them."""

    @property
    def has_expired(self) -> bool:
        return self.expires_at is not None and self.expires_at <= time.time()


@dataclass(frozen=True)
class Audience:
    """Who may decide one request."""

    by: tuple[str, ...] | None
    user: str
    reporter: str

    def admits(self, participant: Participant) -> bool:
        if self.by is None:
            return participant.id == self.user
        return is_among(participant, self.by) and not self.is_own(participant)

    def is_own(self, participant: Participant) -> bool:
        """Whether the request is one that others must decide for this participant."""
        return self.by is not None and participant.id in (self.user, self.reporter)


class NamedFile(BaseModel):
    id: str
    name: str
    media_type: str
    size: int


class Approval(BaseModel):
    """An open request, as an inbox lists it."""

    id: str
    agent: str
    task_id: str
    user: str | None
    tool: str
    arguments: JsonObject
    editable: tuple[str, ...]
    asked_at: AwareDatetime
    expires_at: AwareDatetime | None
    by: tuple[str, ...] | None
    warning: str | None
    only_lower: tuple[str, ...] = ()
    files: tuple[NamedFile, ...] = ()


class Decision(BaseModel):
    """Strict, because a decision that is half understood is not a yes."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False, frozen=True)

    approved: bool
    arguments: JsonObject | None = None
    """The whole new set."""
    text: Annotated[str, Field(max_length=MAX_REASON)] | None = None

    @field_validator("arguments")
    @classmethod
    def _finite(cls, arguments: JsonObject | None) -> JsonObject | None:
        json.dumps(arguments, allow_nan=False)  # 1e999 is read as infinity, and would be stored as null.
        return arguments
