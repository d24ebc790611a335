"""One line of the audit record. It is stored in the same commit as the change that it tells of."""

from datetime import UTC, datetime
from typing import Literal

from pydantic import AwareDatetime, BaseModel, Field

from tiny_harness.task.approvals import Channel
from tiny_harness.task.transcript import JsonObject

CallEvent = Literal["requested", "edited", "approved", "denied", "expired", "withdrawn", "settled"]
OperatorEvent = Literal["canceled", "retried", "purged", "erased", "started", "unscheduled"]


class AuditEntry(BaseModel):
    at: AwareDatetime = Field(default_factory=lambda: datetime.now(UTC))
    event: CallEvent | OperatorEvent
    agent: str = ""
    task_id: str = ""
    user: str | None = None
    """These three are filled in when the entry is stored."""
    call: int | None = None
    tool: str | None = None
    arguments: JsonObject = Field(default_factory=JsonObject)
    approval_id: str | None = None
    asked_by: str | None = None
    """The agent whose tool it is. Each agent that passes a request on to the user records it too."""
    approvers: tuple[str, ...] | None = None
    by: str | None = None
    via: Channel | None = None
    text: str | None = None
    happened: bool | None = None
    """Of a settlement."""

    def without(self, user_id: str) -> "AuditEntry":
        """What was decided, when and by which of the staff. A reason may name the user, so it goes too."""
        by = None if self.by in (user_id, self.user) else self.by
        approvers = self.approvers and tuple(each for each in self.approvers if each != user_id)
        return self.model_copy(
            update={"user": None, "arguments": {}, "text": None, "by": by, "approvers": approvers}
        )
