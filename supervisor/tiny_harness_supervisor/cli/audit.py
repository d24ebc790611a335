"""`tiny-harness audit`."""

import json
import time
from contextlib import ExitStack, aclosing
from typing import TYPE_CHECKING

from tiny_harness_supervisor.cli import flags
from tiny_harness_supervisor.cli.target import Target

if TYPE_CHECKING:
    from anyio.abc import ObjectReceiveStream, ObjectSendStream

    from tiny_harness.config import Settings
    from tiny_harness.task.audit import AuditEntry


async def audit(*, target: Target, since: str | None = None, user: str | None = None) -> None:
    """Print each request, decision and change by an operator as JSON lines, the oldest first.

    ```
    tiny-harness audit --config agents/ --since 1d --user alice
    ```

    Parameters
    ----------
    since
        Only entries of this last stretch of time, such as 30m, 12h or 7d.
    user
        Only entries of tasks that worked for this user.
    """
    import anyio

    from tiny_harness.operations.approvals import audit_entries
    from tiny_harness.task.audit import AuditEntry

    start = 0 if since is None else time.time() - (flags.seconds("--since", since) or 0)
    user = None if user is None else flags.checked_id("--user", user)

    # Each store is read by its own task, so that they can close in any order.
    async def read(settings: "Settings", send: "ObjectSendStream[AuditEntry]") -> None:
        async with aclosing(audit_entries(settings, since=start, user=user)) as entries:
            async for entry in entries:
                await send.send(entry)
        await send.aclose()

    agents = target.stored_agents()
    with ExitStack() as stack:
        async with anyio.create_task_group() as readers:
            streams: list[ObjectReceiveStream[AuditEntry]] = []
            for settings in agents:
                send, receive = anyio.create_memory_object_stream[AuditEntry]()
                readers.start_soon(read, settings, stack.enter_context(send))
                streams.append(stack.enter_context(receive))
            await _print_merged(streams)


async def _print_merged(streams: "list[ObjectReceiveStream[AuditEntry]]") -> None:
    heads = {stream: entry for stream in streams if (entry := await anext(stream, None))}
    while heads:
        oldest = min(heads, key=lambda stream: heads[stream].at)
        print(json.dumps(heads.pop(oldest).model_dump(mode="json")))
        if entry := await anext(oldest, None):
            heads[oldest] = entry
