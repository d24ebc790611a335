"""Asking a peer to push its task's changes to us."""

from contextlib import suppress

from a2a import types as a2a

from tiny_harness.calls.context import CallContext
from tiny_harness.peers.child import MAX_ID
from tiny_harness.peers.errors import PeerError
from tiny_harness.peers.peer import Peer
from tiny_harness.telemetry.redaction import mint_token

_REMOVE_SECONDS = 5


async def register_push(call: CallContext, peer: Peer, child_id: str) -> None:
    token, client, config_id = mint_token(), await peer.client(), None
    await call.change(lambda task: task.call(call.number).open_delegation.expect_push(token))
    config = a2a.TaskPushNotificationConfig(
        id=call.id,
        task_id=child_id,
        url=f"{call.agent.url}/a2a/push/{call.id}",
        token=token,
        authentication=a2a.AuthenticationInfo(scheme="Bearer", credentials=peer.token)
        if peer.token
        else None,
    )
    with suppress(PeerError), peer.exchange():
        config_id = (await client.create_task_push_notification_config(config)).id[:MAX_ID] or call.id
    await call.change(lambda task: task.call(call.number).open_delegation.settle_push(config_id))


async def remove_push(call: CallContext, peer: Peer, child_id: str) -> None:
    if (delegation := call.delegation).token_digest:
        request = a2a.DeleteTaskPushNotificationConfigRequest(
            task_id=child_id, id=delegation.push_id or call.id
        )
        with suppress(PeerError), peer.exchange(_REMOVE_SECONDS):
            await (await peer.client()).delete_task_push_notification_config(request)
