"""Push delivery: each webhook gets its task's status events in order and at least once."""

import time
from collections.abc import Collection
from contextlib import suppress

import anyio
import httpx
from a2a import types as a2a
from a2a.compat.v0_3.conversions import to_compat_task
from anyio.abc import TaskGroup

from tiny_harness import registry, wire
from tiny_harness.peers.client import tls_context
from tiny_harness.push.addresses import Forbidden, checked_addresses
from tiny_harness.store.database import StoreUnavailable
from tiny_harness.store.webhooks import Delivery, Webhooks
from tiny_harness.telemetry.context import acting_as
from tiny_harness.telemetry.logs import get_logger

log = get_logger(__name__)

MAX_ATTEMPTS = 12
_MAX_BACKOFF_SECONDS = 600
_POST_SECONDS = 10
_IDLE_SECONDS = 5
_AT_ONCE = 32


class PushSender:
    def __init__(self, agent_id: str, webhooks: Webhooks, allowed_hosts: Collection[str]) -> None:
        self._agent_id = agent_id
        self._webhooks = webhooks
        self._allowed_hosts = allowed_hosts
        self._busy: dict[tuple[str, str], str] = {}
        """The reporter of each webhook that is being posted to."""

    async def run(self) -> None:
        async with anyio.create_task_group() as group:
            while True:
                self._webhooks.due = news = anyio.Event()
                pause = _IDLE_SECONDS
                with suppress(StoreUnavailable):
                    pause = await self._start_due(group)
                with anyio.move_on_after(pause):
                    await news.wait()

    async def _start_due(self, group: TaskGroup) -> float:
        """Returns the seconds until the next look."""
        full = {reporter for reporter in self._busy.values() if not self._has_room(reporter)}
        for due in await self._webhooks.upcoming(2 * _AT_ONCE, not_of=full):
            if due.at > time.time():
                return min(_IDLE_SECONDS, due.at - time.time())
            if len(self._busy) == _AT_ONCE:
                break
            if not self._has_room(due.reporter):
                return 0  # Their backlog may hide the webhooks of others.
            if (due.task_id, due.webhook_id) not in self._busy:
                self._busy[due.task_id, due.webhook_id] = due.reporter
                group.start_soon(self._drain, due.task_id, due.webhook_id)
        return _IDLE_SECONDS

    def _has_room(self, reporter: str) -> bool:
        """The rule of FairSlots. Its queue is of no use here, as what waits stays in the store."""
        return list(self._busy.values()).count(reporter) < _AT_ONCE - len(self._busy)

    async def _drain(self, task_id: str, webhook_id: str) -> None:
        try:
            with acting_as(self._agent_id, task_id):
                while delivery := await self._webhooks.claim(task_id, webhook_id):
                    await self._webhooks.release(delivery, retry_in=await self._attempt(delivery))
        except StoreUnavailable:
            await anyio.sleep(_IDLE_SECONDS)
        finally:
            del self._busy[task_id, webhook_id]
            self._webhooks.due.set()

    async def _attempt(self, delivery: Delivery) -> float | None:
        """The seconds until the next try, or None if there is to be none."""
        try:
            with anyio.fail_after(_POST_SECONDS):
                status = await self._post(delivery)
            if httpx.codes.is_success(status):
                return None
            cause = f"HTTP {status}"
        except Forbidden as refusal:
            log.warning("a push was not sent: %s", refusal)
            return None
        except Exception as error:  # One caller's odd URL must not end everybody's deliveries.
            cause = type(error).__name__
        if delivery.failures + 1 < MAX_ATTEMPTS:
            return min(2**delivery.failures, _MAX_BACKOFF_SECONDS)
        log.warning("a push was given up after %d attempts: %s", MAX_ATTEMPTS, cause)
        return None

    async def _post(self, delivery: Delivery) -> int:
        webhook = delivery.webhook
        url = httpx.URL(webhook.url)
        headers = {"Host": url.netloc.decode()}
        if webhook.token:
            headers[wire.PUSH_TOKEN_HEADER] = webhook.token
        if webhook.credentials:
            headers["Authorization"] = f"{webhook.scheme} {webhook.credentials}"
        if registry.is_push_route(webhook.url):  # Under its name, a sibling's push is not rate-limited.
            headers[wire.PARTICIPANT_HEADER] = self._agent_id
        if not webhook.legacy:
            headers["Content-Type"] = "application/a2a+json"
        # We connect to an address that was checked, so the name cannot change its answer in between.
        addresses = await checked_addresses(webhook.url, self._allowed_hosts)
        request = httpx.Request(
            "POST",
            url.copy_with(host=addresses[delivery.failures % len(addresses)]),
            headers=headers,
            json=_payload(delivery),
            extensions={"sni_hostname": url.raw_host.decode()},
        )
        # A bare transport follows no redirect, keeps no cookie and reads no body.
        async with httpx.AsyncHTTPTransport(verify=tls_context()) as transport:
            response = await transport.handle_async_request(request)
            await response.aclose()
        return response.status_code


def _payload(delivery: Delivery) -> object:
    update = wire.status_to_wire(delivery.task_id, delivery.context_id, delivery.event)
    if delivery.webhook.legacy:
        task = a2a.Task(
            id=update.task_id, context_id=update.context_id, status=update.status, metadata=update.metadata
        )
        return to_compat_task(task).model_dump(mode="json", by_alias=True, exclude_none=True)
    return wire.to_json(a2a.StreamResponse(status_update=update))
