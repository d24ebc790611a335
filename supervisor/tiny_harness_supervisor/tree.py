"""Components that start in order and stop in reverse, each within a deadline.

A plain task group cancels all its tasks at once. Here each component runs in a shielded scope of its own,
and the scopes are cancelled and awaited in turn.
"""

import logging
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import asynccontextmanager

import anyio
from anyio.abc import TaskGroup

_log = logging.getLogger(__name__)


class ComponentFailed(Exception):
    """The component called `name` raised `error`."""

    def __init__(self, name: str, error: Exception) -> None:
        super().__init__(name, error)
        self.name = name
        self.error = error


class Component:
    """One supervised task. It reports that it is up with `started()` or `hold()`."""

    def __init__(self, name: str, stop_timeout: float, on_failure: Callable[[ComponentFailed], None]) -> None:
        self.name = name
        self._stop_timeout = stop_timeout
        self._on_failure = on_failure
        self._scope = anyio.CancelScope(shield=True)
        self._holding: anyio.CancelScope | None = None
        self._start_failure: ComponentFailed | None = None
        self._settled = anyio.Event()
        self.ended = anyio.Event()

    def started(self, value: None = None) -> None:
        self._settled.set()

    async def hold(self, watch: Callable[[], Awaitable[object]]) -> None:
        """Report the start, and return when it is this component's turn to stop.

        An error from `watch` stops the tree, but what the component holds stays open until that turn.
        """
        self.started()
        with anyio.CancelScope() as self._holding:
            try:
                await watch()
            except Exception as error:
                self._on_failure(ComponentFailed(self.name, error))
            await anyio.sleep_forever()

    async def ready(self) -> None:
        """Wait for the start. A failed start is raised here, and is the caller's to handle."""
        await self._settled.wait()
        if self._start_failure:
            raise self._start_failure

    async def run(self, function: "Callable[[Component], Awaitable[object]]") -> None:
        try:
            with self._scope:
                await function(self)
        except Exception as error:
            if self._settled.is_set():
                self._on_failure(ComponentFailed(self.name, error))
            else:
                self._start_failure = ComponentFailed(self.name, error)
        finally:
            self._settled.set()
            self.ended.set()

    async def stop(self) -> None:
        (self._holding or self._scope).cancel()
        with anyio.move_on_after(self._stop_timeout, shield=True):
            await self.ended.wait()
            return
        _log.error("%s did not stop within %g s; going on without it", self.name, self._stop_timeout)
        self._scope.cancel()


class Tree:
    def __init__(self, group: TaskGroup) -> None:
        self._group = group
        self._overdue: list[Component] = []
        self.components: list[Component] = []
        self.failure: ComponentFailed | None = None

    def add(
        self,
        name: str,
        function: Callable[[Component], Awaitable[object]],
        *,
        stop_timeout: float = 15,
        before: Component | None = None,
    ) -> Component:
        """Begin to start a component, last in the order or before another. Its `ready()` waits for it."""
        component = Component(name, stop_timeout, self._fail)
        self.components.insert(self.components.index(before) if before else len(self.components), component)
        self._group.start_soon(component.run, function, name=name)
        return component

    async def stop(self, component: Component) -> None:
        await component.stop()
        self.components.remove(component)
        if not component.ended.is_set():
            self._overdue.append(component)

    @property
    def is_stuck(self) -> bool:
        return any(not component.ended.is_set() for component in self._overdue)

    def _fail(self, failure: ComponentFailed) -> None:
        self.failure = self.failure or failure  # The first is the cause; the rest tend to be its effects.
        self._group.cancel_scope.cancel()


@asynccontextmanager
async def open_tree(*, give_up: Callable[[], object]) -> AsyncGenerator[Tree]:
    """Run the block, then stop the components. If one fails, the block ends with ComponentFailed.

    A task group cannot be left while one of its tasks runs, so if a component never stops, `give_up` is
    called after all the others have stopped. It should end the process.
    """
    error: Exception | None = None
    tree = Tree(group := anyio.create_task_group())
    async with group:
        try:
            yield tree
        except Exception as raised:
            error = raised  # Raised below, where the task group cannot wrap it.
        finally:
            while tree.components:
                await tree.stop(tree.components[-1])
            if tree.is_stuck:
                give_up()
    if error := tree.failure or error:
        raise error
