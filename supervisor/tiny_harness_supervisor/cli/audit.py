"""`tiny-harness audit`."""

import json
import time

from tiny_harness_supervisor.cli import flags
from tiny_harness_supervisor.cli.target import Target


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
    from tiny_harness.operations.audit import audit_entries

    start = 0 if since is None else time.time() - (flags.seconds("--since", since) or 0)
    user = None if user is None else flags.checked_id("--user", user)
    async with target.fleet() as fleet:
        async for entry in audit_entries(fleet, since=start, user=user):
            print(json.dumps(entry.model_dump(mode="json")))
        fleet.require_all()
