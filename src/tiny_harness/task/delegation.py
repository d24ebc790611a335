"""What a call remembers of the task that it handed to another agent."""

import hashlib
import hmac
import time
from typing import Literal, NamedTuple

from pydantic import BaseModel, Field

from tiny_harness.task.budget import Share
from tiny_harness.task.requests import Request, Response
from tiny_harness.task.timeline import TimelineEntry
from tiny_harness.task.transcript import Trouble, Usage
from tiny_harness.task.waiting import Waiting
from tiny_harness.telemetry.spans import TraceIds

_ANSWERED_SECONDS = 15
_SLOWEST_CHECK_SECONDS = 300
_SLOWEST_PARKED_CHECK_SECONDS = 3600
_PUSHED_CHECK_SECONDS = 60
_WAKING_SECONDS = 0.5


class SubTask(BaseModel):
    peer: str
    task_id: str
    state: str
    usage: Usage = Usage()
    troubles: tuple[Trouble, ...] = ()
    has_told_trouble: bool = False
    """The child reported trouble. Only our own agents do, and a retry can safely ask those again."""


class ChildSnapshot(NamedTuple):
    """A child as it was last seen: its state, what it has done, and what it asks or says."""

    sub_task: SubTask
    timeline: list[TimelineEntry]
    request: Request | None
    progress: str
    waiting: Waiting | None = None


class PeerAddress(BaseModel):
    """Enough to cancel a child after its peer's entry has left the settings. It holds no secret."""

    url: str | None = None
    token_env: str | None = None
    headers: dict[str, str] = Field(default_factory=dict[str, str])


class DelegationRecord(BaseModel):
    """A delegation that is under way. It outlives a canceled task until the child is canceled too."""

    peer: str
    trace: TraceIds
    address: PeerAddress = PeerAddress()
    context_id: str = ""
    share: Share | None = None
    """None if release 0.1 began it."""
    first_error: str = ""
    """Why a send that may have arrived was not acknowledged."""
    token_digest: str | None = None
    push: Literal["untried", "registered", "refused"] = "untried"
    push_id: str | None = None
    responses: int = 0
    wakes: int = 0
    """For how many of our task's unread messages the child has been woken from a sleep."""
    answered: tuple[str, float] | None = None
    """The request that we last responded to, and when: a slow peer may still show it."""
    held: list[Response] = Field(default_factory=list[Response])
    """A child that makes several requests at once gets all the responses together."""
    progress: str = ""
    changed_at: float = 0
    """When the child was last seen to change its state, or was given a response."""
    failing_since: float | None = None
    missing_since: float | None = None

    def leave_context_to_peer(self) -> None:
        """A peer may refuse context ids that it did not make."""
        self.context_id = ""

    def expect_push(self, token: str) -> None:
        self.token_digest = _digest(token)

    def settle_push(self, config_id: str | None) -> None:
        self.push, self.push_id = "registered" if config_id else "refused", config_id

    def accepts_push(self, token: str) -> bool:
        return hmac.compare_digest(self.token_digest or "", _digest(token))

    def must_wake_child(self, waiting: Waiting | None, unread: int) -> bool:
        return waiting is not None and waiting.reason == "time" and unread > self.wakes

    def has_answered(self, request: Request) -> bool:
        request_id, at = self.answered or ("", 0)
        return request_id == request.request_id and time.time() < at + _ANSWERED_SECONDS

    def note_lost_send(self, error: str) -> None:
        self.first_error = error

    def note_failure(self, *, missing: bool) -> None:
        self.failing_since = self.failing_since or time.time()
        self.missing_since = (self.missing_since or time.time()) if missing else None

    def note_success(self) -> None:
        self.failing_since = self.missing_since = None

    def next_check(self, interval: float, *, parked: bool, waiting: Waiting | None = None) -> float:
        """The seconds until we ask about the child again. The longer nothing happens, the less we ask."""
        now = time.time()
        quiet = now - (self.changed_at or now)
        if parked:  # It waits for a person, whose reply wakes us.
            return max(interval, min(quiet / 10, _SLOWEST_PARKED_CHECK_SECONDS))
        if self.failing_since:
            return max(min(interval, 1), min((now - self.failing_since) / 2, _SLOWEST_CHECK_SECONDS))
        if waiting and self.push == "registered":  # The check is only for a push that was lost.
            return max(interval, _PUSHED_CHECK_SECONDS, min(quiet / 10, _SLOWEST_PARKED_CHECK_SECONDS))
        if waiting:
            ends_in = waiting.ends_at - now if waiting.ends_at > now else interval
            return min(max(interval, min(quiet / 10, _SLOWEST_CHECK_SECONDS)), ends_in + _WAKING_SECONDS)
        soonest = interval if self.push == "registered" else min(interval, max(0.2, quiet / 2))
        return max(soonest, min(quiet / 10, _SLOWEST_CHECK_SECONDS))


def _digest(token: str) -> str:
    return hashlib.sha256(token.encode()).hexdigest()
