"""What a request needs of a running agent."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from a2a.types import AgentCard

from tiny_harness.config import Settings
from tiny_harness.durable.dispatcher import Dispatcher
from tiny_harness.store.store import Store
from tiny_harness.task.people import Participant
from tiny_harness.task_service import TaskService
from tiny_harness.web.limits import Refusal
from tiny_harness.web.listeners import Listeners
from tiny_harness.web.shares import Share
from tiny_harness.web.uploads import Uploads


@dataclass(frozen=True)
class AgentState:
    settings: Settings
    card: AgentCard
    tasks: TaskService
    store: Store
    dispatcher: Dispatcher
    listeners: Listeners
    started_at: float = field(default_factory=time.time)


@dataclass
class RequestContext:
    """One request: to which agent, and from whom. The gate leaves it in the ASGI scope."""

    agent: AgentState
    participant: Participant | None
    share: Share
    count_user: Callable[[Participant | None], None]
    """Counts a trusted agent's new task against the rate of its user. Raises Refusal."""
    uploads: Uploads
    has_bad_token: bool
    """It has an Authorization header, and the resolver took it for nobody's."""
    refusal: Refusal | None = None
    """The gate answers with this in place of the SDK's error, which could not be a 429."""


@dataclass(frozen=True)
class Span:
    """The agents that an operator's request is for, if it is for more than the one whose gate it passed."""

    agents: Sequence[tuple[Settings, Callable[[], AgentState | None]]]
    has_resolver: bool


CONTEXT = "tiny_harness.request"
SPAN = "tiny_harness.span"
