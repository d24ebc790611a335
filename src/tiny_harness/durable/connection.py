"""One connection to each Temporal server, shared by the agents of an event loop."""

import functools
import os
from collections.abc import AsyncGenerator, Callable, Hashable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Generic, TypeVar

import anyio
import anyio.to_thread
from anyio.lowlevel import current_token
from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest, RegisterNamespaceRequest
from temporalio.client import Client
from temporalio.runtime import LogForwardingConfig, LoggingConfig, Runtime, TelemetryConfig, TelemetryFilter
from temporalio.service import GrpcCompression, RPCError, RPCStatusCode, TLSConfig

from tiny_harness.config import Settings
from tiny_harness.config.certificates import Certificates, read_certificates
from tiny_harness.config.needs import unset_variables
from tiny_harness.durable.embedded import EmbeddedServer, embedded_server, running_address
from tiny_harness.durable.refusals import explain_refusal
from tiny_harness.errors import ConfigError, HarnessError
from tiny_harness.telemetry.logs import get_logger

__all__ = ["Client", "Connection", "attach", "connect"]

log = get_logger(__name__)

T = TypeVar("T")

# Time for a server that was started together with this process to come up.
REMOTE_SECONDS = 10
_EMBEDDED_SECONDS = 60


@dataclass(frozen=True)
class Connection:
    client: Client
    address: str
    _server: EmbeddedServer | None

    async def watch(self) -> None:
        """Raises HarnessError when the embedded server exits. A remote server is left to come back."""
        await (self._server.watch() if self._server else anyio.sleep_forever())


class _Shared(Generic[T]):
    """Resources that their first user opens and their last user closes, whichever tasks those are."""

    def __init__(self) -> None:
        self._locks: dict[Hashable, anyio.Lock] = {}
        self._users: dict[Hashable, int] = {}
        self._open: dict[Hashable, tuple[T, AsyncExitStack]] = {}

    @asynccontextmanager
    async def use(
        self, name: Hashable, opener: Callable[[], AbstractAsyncContextManager[T]]
    ) -> AsyncGenerator[T]:
        key = (current_token(), name)
        lock = self._locks.setdefault(key, anyio.Lock())
        self._users[key] = self._users.get(key, 0) + 1
        try:
            async with lock:
                if key not in self._open:
                    stack = AsyncExitStack()
                    self._open[key] = await stack.enter_async_context(opener()), stack
            yield self._open[key][0]
        finally:
            try:
                if self._users[key] == 1 and key in self._open:
                    with anyio.CancelScope(shield=True):
                        lock.acquire_nowait()  # a newcomer waits for the close, then opens afresh
                        try:
                            await self._open.pop(key)[1].aclose()
                        finally:
                            lock.release()
            finally:
                self._users[key] -= 1
                if not self._users[key]:
                    del self._users[key], self._locks[key]


_servers = _Shared[EmbeddedServer]()
_clients = _Shared[Client]()


@asynccontextmanager
async def connect(settings: Settings) -> AsyncGenerator[Connection]:
    """Starts the embedded server if need be. Holds no cancel scope: any task may leave it, in any order."""
    temporal = settings.temporal
    async with AsyncExitStack() as stack:
        server, address = None, temporal.remote_address
        if address is None:
            database = _database(settings)
            start = functools.partial(embedded_server, temporal.embedded, database)
            server = await stack.enter_async_context(_servers.use(database, start))
            address = server.address
            wanted = temporal.embedded
            if wanted.persist != server.settings.persist or wanted.port not in (None, server.settings.port):
                raise HarnessError(
                    f"{settings.label}: another agent started the embedded Temporal server of {database} "
                    "with a different port or persist. Make [temporal.embedded] the same in both."
                )
        # They are part of the name, so that an agent which starts after a renewal uses the new ones.
        certificates = await anyio.to_thread.run_sync(read_certificates, settings)
        name = (address, temporal.namespace, temporal.use_tls, settings.temporal_key, certificates)
        dial = functools.partial(_client, settings, address, certificates)
        client = await stack.enter_async_context(_clients.use(name, dial))
        yield Connection(client, address, server)


@asynccontextmanager
async def attach(settings: Settings, *, in_service: bool = False) -> AsyncGenerator[Client | None]:
    """A client of the remote server, or of the embedded one if some process is running it. Starts nothing."""
    if not in_service:
        _require_the_services_server(settings)
    address = settings.temporal.remote_address or await running_address(_database(settings))
    certificates = await anyio.to_thread.run_sync(read_certificates, settings)
    async with AsyncExitStack() as stack:
        yield await stack.enter_async_context(_client(settings, address, certificates)) if address else None


def _require_the_services_server(settings: Settings) -> None:
    """An operator's shell may lack the service's variables, and a wake sent elsewhere would be lost."""
    if problems := unset_variables(settings, "temporal"):
        raise ConfigError(*problems)
    for key in ("address", "namespace"):
        value = getattr(settings.temporal, key) if key in settings.temporal.model_fields_set else ""
        for name in settings.layers.defaulted(("temporal", key), value):
            log.warning(
                "%s is not set, so %s uses the default of [temporal] %s. Export it if the service has it.",
                *(name, settings.agent.id, key),
            )


def _database(settings: Settings) -> Path:
    return Path(os.path.realpath(settings.temporal_database))


@functools.cache
def _runtime() -> Runtime:
    """Our own, because the default one writes the Rust core's logs straight to the terminal."""
    forwarding = LogForwardingConfig(get_logger("temporalio.core"), append_target_to_name=False)
    return Runtime(
        telemetry=TelemetryConfig(logging=LoggingConfig(TelemetryFilter("WARN", "ERROR"), forwarding))
    )


@asynccontextmanager
async def _client(settings: Settings, address: str, certificates: Certificates) -> AsyncGenerator[Client]:
    seconds = _EMBEDDED_SECONDS if settings.embedded else REMOTE_SECONDS
    client, cause = None, "no answer"
    with anyio.move_on_after(seconds):
        while client is None:
            try:
                client = await _dial(settings, address, certificates)
            except (RuntimeError, RPCError) as error:
                cause = str(error)
                await anyio.sleep(0.05 if settings.embedded else 0.5)
    if client is None:
        tls = "with" if settings.temporal.use_tls else "without"
        raise HarnessError(
            f"Temporal at {address} could not be reached {tls} TLS in {seconds} s: "
            + explain_refusal(cause, settings.temporal)
        )
    yield client  # a Client has no close(): its connection ends with its last reference


async def _dial(settings: Settings, address: str, certificates: Certificates) -> Client:
    tls = TLSConfig(
        server_root_ca_cert=certificates.tls_ca,
        client_cert=certificates.tls_cert,
        client_private_key=certificates.tls_key,
    )
    namespace = settings.temporal.namespace
    client = await Client.connect(
        address,
        namespace=namespace,
        api_key=settings.temporal_key,
        tls=not settings.embedded and settings.temporal.use_tls and tls,
        runtime=_runtime(),
        grpc_compression=GrpcCompression.NONE,  # history holds only ids
    )
    await (_create_namespace if settings.embedded else _check_namespace)(client)
    return client


async def _check_namespace(client: Client) -> None:
    try:
        await client.workflow_service.describe_namespace(DescribeNamespaceRequest(namespace=client.namespace))
    except RPCError as error:
        if error.status != RPCStatusCode.NOT_FOUND:
            raise
        raise HarnessError(
            f'Temporal at {client.service_client.config.target_host} has no namespace "{client.namespace}". '
            "Create it, or correct [temporal] namespace."
        ) from None


async def _create_namespace(client: Client) -> None:
    """Registers without looking first, because the server would remember "not found" for a while."""
    request = RegisterNamespaceRequest(namespace=client.namespace)
    request.workflow_execution_retention_period.FromTimedelta(timedelta(days=1))
    try:
        await client.workflow_service.register_namespace(request)
    except RPCError as error:
        if error.status != RPCStatusCode.ALREADY_EXISTS:
            raise
    await client.count_workflows("WorkflowId = 'any'")  # fails until the namespace is usable
