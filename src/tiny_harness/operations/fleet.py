"""The agents that an operation spans, and who makes it."""

from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import anyio

from tiny_harness.config import Settings
from tiny_harness.config.values import is_valid_id
from tiny_harness.durable.connection import attach
from tiny_harness.durable.dispatcher import open_dispatcher
from tiny_harness.durable.temporal import Temporal
from tiny_harness.errors import HarnessError
from tiny_harness.store.rows import UnknownTask
from tiny_harness.store.store import Store, open_store
from tiny_harness.task.approvals import Channel
from tiny_harness.task.audit import AuditEntry, OperatorEvent
from tiny_harness.task.people import Participant
from tiny_harness.task.task import Task

Wake = Callable[[Task], None]
"""Has a changed task acted on."""


class NoSuchTask(HarnessError):
    pass


@dataclass(frozen=True, eq=False)
class Member:
    settings: Settings
    store: Store
    waking: Callable[[], AbstractAsyncContextManager[Wake]]
    """Enter it before the change, so that nothing changes if Temporal cannot be reached."""

    @property
    def id(self) -> str:
        return self.settings.agent.id

    async def find(self, task_id: str) -> "Found | None":
        with suppress(UnknownTask):
            return Found(self, await self.store.get(task_id)) if is_valid_id(task_id) else None
        return None


class Found(NamedTuple):
    member: Member
    task: Task


@dataclass(frozen=True)
class Operator:
    participant: Participant
    via: Channel

    def entry(self, event: OperatorEvent, text: str | None = None) -> AuditEntry:
        return AuditEntry(event=event, by=self.participant.id, via=self.via, text=text)


@dataclass(frozen=True)
class Fleet:
    members: Sequence[Member]
    only: str | None = None
    """The one agent at which tasks are looked for. A chain is followed into the others too."""
    unavailable: Mapping[str, str] = field(default_factory=dict[str, str])
    """The agents that could not be reached, each with the cause."""
    off_limits: Sequence[str] = ()
    """Those of which the caller is no operator."""

    @property
    def chosen(self) -> list[Member]:
        return [member for member in self.members if self.only in (None, member.id)]

    @property
    def unsearched(self) -> dict[str, str]:
        return {agent: cause for agent, cause in self.unavailable.items() if self.only in (None, agent)}

    async def locate(self, task_id: str) -> Found:
        for member in self.chosen:
            if found := await member.find(task_id):
                return found
        self.require_all(f"No task {task_id:.100} was found. ")
        subject = f"The agent {self.chosen[0].id} has" if len(self.chosen) == 1 else "These agents have"
        raise NoSuchTask(f"{subject} no such task. `tasks list` shows them.")

    def require_all(self, preface: str = "") -> None:
        if causes := "".join(f"\n{agent}: {cause}" for agent, cause in self.unsearched.items()):
            raise HarnessError(f"{preface}These agents could not be searched:{causes}")


@asynccontextmanager
async def open_fleet(agents: Sequence[Settings], only: str | None = None) -> AsyncGenerator[Fleet]:
    """Straight to the stores, also while the service runs. One that cannot be opened holds up no other."""
    members: list[Member] = []
    failures: dict[str, HarnessError] = {}
    async with AsyncExitStack() as stack:
        for settings in agents:
            try:
                if await has_store(settings):  # Otherwise it has never run.
                    store = await stack.enter_async_context(open_store(settings))
                    members.append(Member(settings, store, partial(_waking, settings, store)))
            except HarnessError as error:
                failures[settings.agent.id] = error
        fleet = Fleet(members, only, {agent: str(error) for agent, error in failures.items()})
        if not fleet.chosen:
            first = next(settings for settings in agents if only in (None, settings.agent.id))
            raise next((failures[agent] for agent in fleet.unsearched), _no_store(first))
        yield fleet


async def has_store(settings: Settings) -> bool:
    return bool(settings.store.url_env) or await anyio.Path(settings.sqlite_path).exists()


def _no_store(settings: Settings) -> HarnessError:
    return HarnessError(f"There is no store at {settings.sqlite_path}. Give the --state-dir of the service.")


@asynccontextmanager
async def _waking(settings: Settings, store: Store) -> AsyncGenerator[Wake]:
    async with attach(settings) as client:
        if client is None:  # The next start wakes it.
            yield lambda _: None
        else:
            async with open_dispatcher(Temporal(client, settings), store) as dispatcher:
                yield dispatcher.dispatch
