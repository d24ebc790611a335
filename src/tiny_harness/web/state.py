"""What a request needs of a running agent."""

import time
from dataclasses import dataclass, field

from a2a.types import AgentCard

from tiny_harness.config import Settings
from tiny_harness.durable.temporal import Temporal
from tiny_harness.store.store import Store
from tiny_harness.task_service import TaskService
from tiny_harness.web.listeners import Listeners


@dataclass(frozen=True)
class AgentState:
    settings: Settings
    card: AgentCard
    tasks: TaskService
    store: Store
    temporal: Temporal
    listeners: Listeners
    started_at: float = field(default_factory=time.time)


@dataclass(frozen=True)
class RequestContext:
    """One request: to which agent, and from whom. The gate leaves it in the ASGI scope."""

    agent: AgentState
    participant: str | None


CONTEXT = "tiny_harness.request"
