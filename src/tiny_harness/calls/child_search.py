"""Looking for the child of a send that was never acknowledged."""

import re

from a2a import types as a2a

from tiny_harness.calls.context import CallContext
from tiny_harness.peers.errors import PeerError
from tiny_harness.peers.peer import Peer

_MAX_PAGES = 20
_CALL_ID = re.compile(r"[0-9a-f-]{36}(\.\d+)+")


async def find_child(call: CallContext, peer: Peer) -> a2a.Task | None:
    """None only if the peer surely has no such task. Raises PeerError if it cannot tell."""
    client, known = await peer.client(), {c.sub_task.task_id for c in call.task.step_calls if c.sub_task}
    query = a2a.ListTasksRequest(context_id=call.delegation.context_id, history_length=100)
    all_explained = True
    for _ in range(_MAX_PAGES):
        try:
            with peer.exchange():
                page = await client.list_tasks(query)
        except NotImplementedError:
            raise PeerError("an A2A 0.3 peer cannot say if it got the request") from None
        for task in page.tasks:
            message_ids = [message.message_id for message in task.history]
            if call.id in message_ids:
                return task
            # A peer need not keep a history, nor our ids in it. Such a task may be the one that we seek.
            all_explained &= task.id in known or any(map(_CALL_ID.fullmatch, message_ids))
        query.page_token = page.next_page_token
        if not query.page_token:
            break
    if query.page_token or not all_explained:
        raise PeerError("it has a task in our context that may have come from this request")
    return None
