"""The parts of a running agent that its steps and calls share. Nothing here belongs to one task."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import anyio

from tiny_harness.agent.answer_type import AnswerType
from tiny_harness.agent.commands import Commands
from tiny_harness.agent.models.lineup import Lineup
from tiny_harness.agent.screens.screen import Screen
from tiny_harness.agent.tools.toolbox import Toolbox
from tiny_harness.concurrency import FairSlots
from tiny_harness.config import Settings
from tiny_harness.peers.peer import Peer
from tiny_harness.store.store import Store
from tiny_harness.telemetry.spans import Tracing

MAX_RUNNERS = 400
MAX_TOOL_CALLS = 400
MAX_FOLLOWERS = 100
"""Subscriptions to children. Each keeps its task's runner, so beyond this many, delegations poll."""


@dataclass(frozen=True)
class Agent:
    settings: Settings
    url: str
    store: Store
    models: Lineup
    toolbox: Toolbox
    commands: Commands
    answer_type: AnswerType | None
    peers: Mapping[str, Peer]
    """By the name of the tool that asks them."""
    takes_pushes: Callable[[], bool]
    tracing: Tracing
    stopping: anyio.Event
    on_answer: Screen | None = None
    runner_slots: FairSlots = field(default_factory=lambda: FairSlots(MAX_RUNNERS))
    tool_slots: FairSlots = field(default_factory=lambda: FairSlots(MAX_TOOL_CALLS))
    followers: anyio.Semaphore = field(
        default_factory=lambda: anyio.Semaphore(MAX_FOLLOWERS, fast_acquire=True)
    )

    def retry_delay(self, failures: int, retry_after: float | None = None) -> float | None:
        """The seconds to wait after this many failures, or None if the attempts are used up."""
        policy = self.settings.retries.default
        if failures >= policy.maximum_attempts:
            return None
        backoff = policy.initial_interval * policy.backoff_coefficient ** min(failures - 1, 64)
        return max(min(backoff, policy.maximum_interval), retry_after or 0)
