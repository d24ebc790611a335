"""One agent: its parts, the order in which they start, and its routes. It binds no port."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from typing import Self, TextIO

import anyio
import anyio.to_thread
from starlette.applications import Starlette
from starlette.routing import Route

from tiny_harness import registry
from tiny_harness.agent.agent import Agent
from tiny_harness.agent.commands import Command, Commands
from tiny_harness.agent.models.protocol import Model
from tiny_harness.agent.opening import open_agent
from tiny_harness.agent.plugins.loading import load_plugins, screen_of
from tiny_harness.agent.plugins.plugin import Plugin
from tiny_harness.agent.screens.screen import Screen
from tiny_harness.agent.tools.functions import Function
from tiny_harness.approval_service import recheck_requests
from tiny_harness.concurrency import Job, racing
from tiny_harness.config import Settings
from tiny_harness.config.schedules import ScheduleSettings
from tiny_harness.durable.connection import Client, connect
from tiny_harness.durable.dispatcher import open_dispatcher
from tiny_harness.durable.heartbeat import keep_beating
from tiny_harness.durable.temporal import Temporal
from tiny_harness.durable.worker import build_worker, run_worker
from tiny_harness.errors import ConfigError, HarnessError
from tiny_harness.push.notices import NoticeSender
from tiny_harness.push.sender import PushSender
from tiny_harness.runner.runners import open_runners
from tiny_harness.store.database import StoreUnavailable
from tiny_harness.store.store import Store, open_store
from tiny_harness.task_service import TaskService
from tiny_harness.telemetry.context import acting_as
from tiny_harness.telemetry.logs import get_logger, logging_to
from tiny_harness.telemetry.metrics import forget_agent
from tiny_harness.telemetry.redaction import add_secrets
from tiny_harness.web.card import build_card
from tiny_harness.web.identity import Resolver
from tiny_harness.web.listeners import Listeners
from tiny_harness.web.mounting import Mounting
from tiny_harness.web.routes import DEFAULT_OPTIONS, RouteOptions, spanning_routes
from tiny_harness.web.state import AgentState

log = get_logger(__name__)

StartGate = Callable[[], Awaitable[Client | None]]

_ABANDON_SECONDS = 5
"""How long past `stop_timeout` a stop waits before it gives up on the worker."""


class Harness:
    """An agent to mount on an app. `async with` starts it, and leaving stops all that it started.

    It lives in a task of its own. So harnesses can be entered and left in any order, and a failure never
    cancels the host: it is logged, the routes answer 503, and `wait` raises it.
    """

    def __init__(
        self,
        settings: Settings,
        client: Client | None = None,
        with_worker: bool = True,
        prefix: str | None = None,
        model: Model | None = None,
        tools: Sequence[Function] = (),
        plugins: Sequence[Plugin] = (),
        commands: Sequence[Command] = (),
        builtin_commands: bool = True,
        log_stream: TextIO | None = None,
    ) -> None:
        self.settings = settings
        self._given_client, self._with_worker, self._log_stream = client, with_worker, log_stream
        self._model, self._tools, self._plugins = model, tools, plugins
        self._own_commands, self._builtin_commands = commands, builtin_commands
        self._commands_with(plugins)  # A mistake in those given here is raised here.
        self._mounting = Mounting(settings, prefix, self._open_state)
        self._gate: StartGate | None = None
        self._life: asyncio.Task[None] | None = None
        self._stopping = anyio.Event()
        self._state: AgentState | None = None

    @property
    def url(self) -> str:
        """The public URL, without a trailing slash."""
        return self._mounting.url

    @property
    def client(self) -> Client:
        if self._state is None:
            raise HarnessError(
                f"The agent {self.settings.agent.id} is not running. Enter it with `async with`."
            )
        return self._state.dispatcher.temporal.client

    def routes(
        self, participant: Resolver | None = None, options: RouteOptions = DEFAULT_OPTIONS
    ) -> list[Route]:
        """The agent's routes. They can be mounted at any time, and answer 503 while it is not running."""
        return self._mounting.routes(participant, options)

    def asgi_app(
        self, participant: Resolver | None = None, options: RouteOptions = DEFAULT_OPTIONS
    ) -> Starlette:
        """The same routes as an app."""
        return Starlette(routes=self.routes(participant, options))

    def locate(self, app: Starlette) -> None:
        """Learn the prefix from where the routes are in `app`. A lifespan calls this before it enters."""
        with acting_as(self.settings.agent.id):
            self._mounting.locate(app)

    def start_after(self, gate: StartGate) -> None:
        """Open the store, model and tools on entering, then await `gate()`. It may return a client to use."""
        self._gate = gate

    def begin_stop(self) -> None:
        """End open streams, refuse new requests and start no more work. Leaving the block does the rest."""
        self._stopping.set()
        if self._state:
            self._state.store.watches.wake_all()

    async def wait(self) -> None:
        """Wait until the agent has stopped. Raises HarnessError if its worker or Temporal failed."""
        if self._life:
            await asyncio.shield(self._life)

    async def check_health(self) -> str | None:
        """What keeps the agent from working, or None."""
        if (state := self._open_state()) is None:
            return "not running"
        try:
            await state.store.upkeep.last_beat()
        except StoreUnavailable as error:
            log.warning("%s", error)
            return "its store is unreachable"
        return None if await state.dispatcher.temporal.is_reachable() else "Temporal is unreachable"

    async def refresh_metrics(self) -> None:
        """Update the metrics that are read from the store now, instead of at the next heartbeat."""
        if state := self._open_state():
            with suppress(StoreUnavailable):
                await state.store.refresh_metrics()

    async def __aenter__(self) -> Self:
        if self._life:
            raise HarnessError(
                f"The agent {self.settings.agent.id} is already running. Enter a Harness once."
            )
        self._leaving, starting = anyio.Event(), asyncio.get_running_loop().create_future()
        self._life = life = asyncio.create_task(self._live(starting), name=f"agent {self.settings.agent.id}")
        try:
            await asyncio.wait([starting, life], return_when=asyncio.FIRST_COMPLETED)
            if not starting.done():
                life.result()
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        self.begin_stop()
        self._leaving.set()
        if life := self._life:
            # A failure was logged or raised already.
            with anyio.CancelScope(shield=True), suppress(Exception):
                await asyncio.shield(life)
        self._life, self._stopping = None, anyio.Event()

    def _open_state(self) -> AgentState | None:
        return None if self._stopping.is_set() else self._state

    async def _live(self, starting: asyncio.Future[None]) -> None:
        async def abandon() -> None:
            await self._leaving.wait()
            if starting.done():
                await anyio.sleep(self.settings.server.stop_timeout + _ABANDON_SECONDS)
                log.warning("the agent did not stop in time")

        agent_id = self.settings.agent.id
        with acting_as(agent_id):
            async with racing(abandon), AsyncExitStack() as stack:
                stack.callback(forget_agent, agent_id)
                if self._log_stream:
                    stack.enter_context(logging_to(self._log_stream, agent_id))
                stack.callback(lambda: starting.done() and log.info("agent stopped"))
                work, watchers = await self._start(stack)
                log.info("agent started")
                starting.set_result(None)
                try:
                    async with racing(*watchers):
                        await work()
                        await self._leaving.wait()
                except Exception as error:
                    log.error("the agent failed: %s", error, exc_info=not isinstance(error, HarnessError))
                    raise
                finally:
                    self.begin_stop()
                    self._state = None

    async def _start(self, stack: AsyncExitStack) -> tuple[Job, list[Job]]:
        """Open each part on `stack`. Returns the work to do until a stop, and the jobs that run beside it."""
        settings, url, stopping = self.settings, self.url, self._stopping
        add_secrets(settings.secrets())
        if problems := settings.missing_secrets():
            raise ConfigError(*problems)
        stack.enter_context(registry.register(settings, url))
        store = await stack.enter_async_context(open_store(settings))
        plugins = [*self._plugins]
        if settings.python_plugins:
            plugins += await anyio.to_thread.run_sync(load_plugins, settings, abandon_on_cancel=True)
        on_message, on_answer = (screen_of(settings, plugins, each) for each in ("on_message", "on_answer"))
        agent = await self._open_agent(stack, store, plugins, on_answer) if self._with_worker else None
        client = (await self._gate() if self._gate else None) or self._given_client
        listeners = Listeners()
        watchers: list[Job] = [
            PushSender(settings, store.webhooks).run,
            lambda: listeners.watch(self.begin_stop),
        ]
        if settings.approvals.webhook:
            watchers.append(NoticeSender(settings, store.approvals).run)
        if client is None:
            connection = await stack.enter_async_context(connect(settings))
            client = connection.client
            watchers.append(connection.watch)
        temporal = Temporal(client, settings)
        runners = agent and await stack.enter_async_context(open_runners(agent))
        dispatcher = await stack.enter_async_context(open_dispatcher(temporal, store, runners))
        if settings.agents:
            log.info("agents roster: %s", ", ".join(entry.id for entry in settings.agents))
        tasks = TaskService(settings, url, store, dispatcher, stopping, on_message, on_answer)
        worker = agent and runners and build_worker(client, agent, runners, dispatcher, partial(_fire, tasks))
        self._state = AgentState(settings, build_card(settings, url), tasks, store, dispatcher, listeners)
        if not (agent and worker and runners):
            return stopping.wait, watchers
        if settings.tools.approval or settings.tools.approve:
            await recheck_requests(store, dispatcher)

        async def work() -> None:
            await run_worker(worker, dispatcher, stopping)
            await runners.drained()

        watchers.append(lambda: keep_beating(agent, dispatcher))
        return work, [*watchers, lambda: dispatcher.keep_watch(settings.task_queue)]

    def _commands_with(self, plugins: Sequence[Plugin]) -> Commands:
        own = [*self._own_commands, *(command for plugin in plugins for command in plugin.commands)]
        return Commands(self.settings, own, built_in=self._builtin_commands)

    async def _open_agent(
        self, stack: AsyncExitStack, store: Store, plugins: Sequence[Plugin], on_answer: Screen | None
    ) -> Agent:
        opening = open_agent(
            self.settings,
            store,
            url=self.url,
            model=self._model,
            tools=self._tools,
            plugins=plugins,
            commands=self._commands_with(plugins),
            on_answer=on_answer,
            takes_pushes=self._mounting.takes_pushes,
            stopping=self._stopping,
        )
        return await stack.enter_async_context(opening)


async def _fire(tasks: TaskService, entry: ScheduleSettings, fired_at: float) -> None:
    from tiny_harness.schedules import fire  # Only an agent with schedules loads it.

    await fire(tasks, entry, fired_at)


def operator_routes(*harnesses: Harness, participant: Resolver | None = None) -> list[Route]:
    """The routes under /operator, across those of these agents that list the caller in `operators`."""
    agents = [(each.settings, each._open_state) for each in harnesses]  # pyright: ignore[reportPrivateUsage]
    return spanning_routes(agents, participant)


def harnesses_lifespan(*harnesses: Harness) -> Callable[[Starlette], AbstractAsyncContextManager[None]]:
    """A lifespan that starts the harnesses in order, each knowing its prefix, and stops them in reverse."""

    @asynccontextmanager
    async def lifespan(app: Starlette) -> AsyncGenerator[None]:
        async with AsyncExitStack() as stack:
            for harness in harnesses:
                harness.locate(app)
                await stack.enter_async_context(harness)
            try:
                yield
            finally:
                for harness in harnesses:  # They drain together.
                    harness.begin_stop()

    return lifespan
