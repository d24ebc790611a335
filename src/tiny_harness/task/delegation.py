"""What a call remembers of the task that it handed to another agent."""

import hashlib
import hmac
import time
from typing import Literal, NamedTuple

from pydantic import BaseModel

from tiny_harness.task.requests import Request
from tiny_harness.task.timeline import TimelineEntry
from tiny_harness.task.transcript import Usage
from tiny_harness.telemetry.spans import TraceIds

_ANSWERED_SECONDS = 15


class SubTask(BaseModel):
    peer: str
    task_id: str
    state: str
    usage: Usage = Usage()


class ChildSnapshot(NamedTuple):
    """A child as it was last seen: its state, what it has done, and what it asks or says."""

    sub_task: SubTask
    timeline: list[TimelineEntry]
    request: Request | None
    progress: str


class DelegationRecord(BaseModel):
    """A delegation that is under way. It outlives a canceled task until the child is canceled too."""

    peer: str
    trace: TraceIds
    context_id: str = ""
    token_digest: str | None = None
    push: Literal["untried", "registered", "refused"] = "untried"
    push_id: str | None = None
    responses: int = 0
    answered: tuple[str, float] | None = None
    """The request that we last responded to, and when: a slow peer may still show it."""
    progress: str = ""

    def leave_context_to_peer(self) -> None:
        """A peer may refuse context ids that it did not make."""
        self.context_id = ""

    def expect_push(self, token: str) -> None:
        self.token_digest = _digest(token)

    def settle_push(self, config_id: str | None) -> None:
        self.push, self.push_id = "registered" if config_id else "refused", config_id

    def accepts_push(self, token: str) -> bool:
        return hmac.compare_digest(self.token_digest or "", _digest(token))

    def has_answered(self, request: Request) -> bool:
        request_id, at = self.answered or ("", 0)
        return request_id == request.request_id and time.time() < at + _ANSWERED_SECONDS


def _digest(token: str) -> str:
    return hashlib.sha256(token.encode()).hexdigest()
