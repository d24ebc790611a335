"""Push delivery: each webhook gets its task's status events in order and at least once."""

import time
from contextlib import suppress

import anyio
import httpx
from a2a import types as a2a
from a2a.compat.v0_3.conversions import to_compat_task
from anyio.abc import TaskGroup

from tiny_harness import registry, wire
from tiny_harness.config import Settings
from tiny_harness.push.addresses import checked_addresses
from tiny_harness.push.posting import IDLE_SECONDS, attempt, post
from tiny_harness.store.database import StoreUnavailable
from tiny_harness.store.webhooks import Delivery, Webhooks
from tiny_harness.task.people import Participant
from tiny_harness.task.privacy import plain_event, sees_details
from tiny_harness.telemetry.context import acting_as

_AT_ONCE = 32


class PushSender:
    def __init__(self, settings: Settings, webhooks: Webhooks) -> None:
        self._agent_id, self._server = settings.agent.id, settings.server
        self._webhooks = webhooks
        self._busy: dict[tuple[str, str], str] = {}
        """The user of each webhook that is being posted to."""

    async def run(self) -> None:
        async with anyio.create_task_group() as group:
            while True:
                self._webhooks.due = news = anyio.Event()
                pause = IDLE_SECONDS
                with suppress(StoreUnavailable):
                    pause = await self._start_due(group)
                with anyio.move_on_after(pause):
                    await news.wait()

    async def _start_due(self, group: TaskGroup) -> float:
        """Returns the seconds until the next look."""
        full = {user for user in self._busy.values() if not self._has_room(user)}
        for due in await self._webhooks.upcoming(2 * _AT_ONCE, not_of=full):
            if due.at > time.time():
                return min(IDLE_SECONDS, due.at - time.time())
            if len(self._busy) == _AT_ONCE:
                break
            if not self._has_room(due.user):
                return 0  # Their backlog may hide the webhooks of others.
            if (due.task_id, due.webhook_id) not in self._busy:
                self._busy[due.task_id, due.webhook_id] = due.user
                group.start_soon(self._drain, due.task_id, due.webhook_id)
        return IDLE_SECONDS

    def _has_room(self, user: str) -> bool:
        """The rule of FairSlots. Its queue is of no use here, as what waits stays in the store."""
        return list(self._busy.values()).count(user) < _AT_ONCE - len(self._busy)

    async def _drain(self, task_id: str, webhook_id: str) -> None:
        try:
            with acting_as(self._agent_id, task_id):
                while delivery := await self._webhooks.claim(task_id, webhook_id):
                    retry_in = await attempt("a push", self._post(delivery), delivery.failures)
                    await self._webhooks.release(delivery, retry_in)
        except StoreUnavailable:
            await anyio.sleep(IDLE_SECONDS)
        finally:
            del self._busy[task_id, webhook_id]
            self._webhooks.due.set()

    async def _post(self, delivery: Delivery) -> int:
        webhook = delivery.webhook
        url = httpx.URL(webhook.url)
        headers = {"Host": url.netloc.decode()}
        if webhook.token:
            headers[wire.PUSH_TOKEN_HEADER] = webhook.token
        if webhook.credentials:
            headers["Authorization"] = f"{webhook.scheme} {webhook.credentials}"
        if sibling := registry.receiver_of_push(webhook.url):  # Under our name, it is not rate-limited.
            headers[sibling.server.participant_header] = self._agent_id
        if not webhook.legacy:
            headers["Content-Type"] = "application/a2a+json"
        # We connect to an address that was checked, so the name cannot change its answer in between.
        addresses = await checked_addresses(webhook.url, self._server.push_allow_hosts)
        request = httpx.Request(
            "POST",
            url.copy_with(host=addresses[delivery.failures % len(addresses)]),
            headers=headers,
            json=self._payload(delivery),
            extensions={"sni_hostname": url.raw_host.decode()},
        )
        return await post(request)

    def _payload(self, delivery: Delivery) -> object:
        reader = Participant(delivery.reporter, delivery.webhook.roles) if delivery.reporter else None
        event = (
            delivery.event
            if sees_details(self._server, reader)
            else plain_event(delivery.event, self._agent_id)
        )
        update = wire.status_to_wire(delivery.task_id, delivery.context_id, event)
        if delivery.webhook.legacy:
            task = a2a.Task(
                id=update.task_id,
                context_id=update.context_id,
                status=update.status,
                metadata=update.metadata,
            )
            return to_compat_task(task).model_dump(mode="json", by_alias=True, exclude_none=True)
        return wire.to_json(a2a.StreamResponse(status_update=update))
