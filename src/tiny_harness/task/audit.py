"""One line of the audit record. A call makes them as it changes, and they are stored in the same commit."""

from datetime import UTC, datetime
from typing import Literal

from pydantic import AwareDatetime, BaseModel, Field

from tiny_harness.task.approvals import Channel
from tiny_harness.task.transcript import JsonObject

AuditEvent = Literal["requested", "edited", "approved", "denied", "expired", "withdrawn", "settled"]


class AuditEntry(BaseModel):
    at: AwareDatetime = Field(default_factory=lambda: datetime.now(UTC))
    event: AuditEvent
    agent: str = ""
    task_id: str = ""
    user: str | None = None
    """These three are filled in when the entry is stored."""
    call: int
    tool: str
    arguments: JsonObject
    approval_id: str | None = None
    asked_by: str | None = None
    """The agent whose tool it is. Each agent that passes a request on to the user records it too."""
    approvers: tuple[str, ...] | None = None
    by: str | None = None
    via: Channel | None = None
    text: str | None = None
    happened: bool | None = None
    """Of a settlement."""
