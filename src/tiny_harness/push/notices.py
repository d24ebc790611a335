"""Telling approvers of each new request, at least once. It is signed as Standard Webhooks describes."""

import base64
import hmac
import time
from contextlib import suppress

import anyio
import httpx
from pydantic_core import to_json

from tiny_harness.config import Settings
from tiny_harness.errors import ConfigError
from tiny_harness.push.posting import IDLE_SECONDS, attempt, post
from tiny_harness.store.approvals import Approvals
from tiny_harness.store.database import StoreUnavailable
from tiny_harness.task.approvals import Approval

_AT_ONCE = 8


class NoticeSender:
    def __init__(self, settings: Settings, approvals: Approvals) -> None:
        self._approvals, self._url, self._key = approvals, settings.approvals.webhook or "", _key(settings)

    async def run(self) -> None:
        while True:
            self._approvals.due = news = anyio.Event()
            pause = IDLE_SECONDS
            with suppress(StoreUnavailable):
                pause = await self._send_due()
            with anyio.move_on_after(pause):
                await news.wait()

    async def _send_due(self) -> float:
        """Returns the seconds until the next look."""
        upcoming = await self._approvals.next_notices(_AT_ONCE)
        async with anyio.create_task_group() as group:
            for approval_id, due_at in upcoming:
                if due_at / 1e6 <= time.time():
                    group.start_soon(self._send, approval_id, due_at)
        return min([IDLE_SECONDS, *(due_at / 1e6 - time.time() for _, due_at in upcoming)])

    async def _send(self, approval_id: str, due_at: int) -> None:
        try:
            if notice := await self._approvals.claim_notice(approval_id, due_at):
                retry_in = await attempt(
                    "a notice to approvers", self._post(notice.approval), notice.failures
                )
                await self._approvals.release_notice(notice, retry_in)
        except StoreUnavailable:
            await anyio.sleep(IDLE_SECONDS)

    async def _post(self, approval: Approval) -> int:
        body = to_json({"type": "approval.requested", "timestamp": approval.asked_at, "data": approval})
        now = str(int(time.time()))
        signature = hmac.digest(self._key, f"{approval.id}.{now}.".encode() + body, "sha256")
        headers = {
            "Content-Type": "application/json",
            "webhook-id": approval.id,
            "webhook-timestamp": now,
            "webhook-signature": f"v1,{base64.b64encode(signature).decode()}",
        }
        return await post(httpx.Request("POST", self._url, headers=headers, content=body))


def _key(settings: Settings) -> bytes:
    secret = settings.secret(settings.approvals.secret_env or "") or ""
    if not secret.startswith("whsec_"):
        return secret.encode(errors="surrogateescape")
    try:
        return base64.b64decode(secret.removeprefix("whsec_"), validate=True)
    except ValueError:
        label = settings.label_of("approvals", "secret_env")
        raise ConfigError(
            f"{label}: the secret of [approvals] secret_env begins with whsec_, so the rest must be "
            "base64. Make one with: echo whsec_$(openssl rand -base64 32)"
        ) from None
