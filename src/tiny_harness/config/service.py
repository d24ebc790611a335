"""The tables that say how an agent is run: HTTP, Temporal, the store and telemetry."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, Strict, field_validator, model_validator

from tiny_harness.config.addresses import is_loopback, split_bind
from tiny_harness.config.marks import Mark
from tiny_harness.config.section import Section
from tiny_harness.config.values import (
    BaseUrl,
    Count,
    FilePath,
    Flag,
    Folder,
    HeaderName,
    HostAndPort,
    Name,
    ParticipantId,
    People,
    Seconds,
    Text,
    Variable,
    WebOrigin,
)
from tiny_harness.config.variables import unset_in


class DemoPerson(Section):
    id: ParticipantId
    """The participant's id."""
    roles: tuple[ParticipantId, ...] = ()
    """The roles, which the console sends in `roles_header`."""


class ServerSettings(Section):
    bind: HostAndPort = "127.0.0.1:8080"
    """The `host:port` to listen at. Port 0 picks a free one."""
    base_url: Annotated[BaseUrl, Mark.PUBLIC_URL] | None = None
    """The agent's public URL, for its card and for pushes. By default it is made from `bind`."""
    max_request_bytes: Count = 1024 * 1024
    """The largest request. If this is not set, a request with files may have 32 MiB."""
    rate_limit_per_minute: Count = 600
    """The most requests a minute from one user, or from one address if the caller is anonymous."""
    rate_limit_exempt: tuple[Text, ...] = ()
    """Participants with no limit on their rate or open requests. Agents of the same process have none."""
    cors_origins: tuple[WebOrigin, ...] = ()
    """Origins whose web pages may call the agent."""
    allow_anonymous: Flag = False
    """Whether a caller with no participant id may send messages, and reach those tasks by id."""
    participant_header: HeaderName = "X-Participant-Id"
    """The header that names the caller, when there is no resolver."""
    roles_header: HeaderName | None = None
    """The header that lists the caller's roles, with commas between them, when there is no resolver."""
    default_participant: ParticipantId | None = None
    """The participant of a request that lacks the `participant_header`, when there is no resolver."""
    trusted_agents: People = ()
    """The callers who may say which user a task is for. Any other caller is taken to be the user."""
    callers: People = ("*",)
    """The people who may start a task."""
    details_for: People = ("*",)
    """The people who see timelines, tool names, plans, usage, peers' progress and the causes of failures."""
    operators: People = ()
    """The people who may read and manage every task, through the routes under /operator."""
    protocols: tuple[Literal["openai", "mcp", "ag-ui"], ...] = ()
    """What the agent speaks besides A2A: any of `openai`, `mcp` and `ag-ui`."""
    push_allow_hosts: tuple[Text, ...] = ()
    """Private hosts that push notifications may be sent to."""
    ui: Flag = False
    """Whether the agent serves the web console at its own `/ui`."""
    ui_dir: Folder | None = None
    """A folder of static files to serve at `/ui` in place of the console."""
    demo_people: tuple[DemoPerson, ...] = ()
    """People whom a visitor to the console can act as, in one click. It has no effect with a resolver."""
    stop_timeout: Seconds = 30
    """How long a stop waits for running tools. A model call gets this or 5 s, whichever is shorter."""

    @model_validator(mode="after")
    def _two_headers(self) -> Self:
        if (self.roles_header or "").lower() == self.participant_header.lower():
            raise ValueError(
                "has the participant_header as its roles_header, so an id would pass for a role. "
                "Give the roles a header of their own."
            )
        return self


class EmbeddedSettings(Section):
    persist: Flag = True
    """Whether the server keeps its state in a file. If not, it keeps it in memory."""
    database_path: FilePath | None = None
    """The server's SQLite file. By default it is `temporal.db` in the state folder."""
    binary_path: FilePath | None = None
    """The Temporal CLI to run. By default it is `temporal` on `PATH`, else the one in `download_dir`."""
    download_dir: FilePath | None = None
    """Where the Temporal CLI is fetched to. By default it is the user's cache folder."""
    port: Annotated[int, Strict(), Field(ge=1, le=65535)] | None = None
    """The server's port on 127.0.0.1. By default it is a free one."""

    @model_validator(mode="after")
    def _file_needs_persistence(self) -> Self:
        if self.database_path and not self.persist:
            raise ValueError("has a database_path, but persist is false. Remove one.")
        return self


class TemporalSettings(Section):
    mode: Literal["embedded", "remote"] | None = None
    """`embedded` or `remote`. By default it is `remote` when there is an `address`."""
    address: Annotated[HostAndPort, Mark.ADDRESS] | None = None
    """The `host:port` of a Temporal server that is already running."""
    namespace: Annotated[Name, Mark.NAMESPACE] = "default"
    """The namespace. The embedded server creates it; a remote server must have it."""
    task_queue: Name | None = None
    """The agent's own task queue. By default it is the agent's id."""
    tls: Flag | None = None
    """Whether to connect to `address` with TLS. By default on, except to loopback with no `tls_*` file."""
    tls_ca: FilePath | None = None
    """A PEM file of the CAs that may sign the server's certificate, in place of the system's."""
    tls_cert: FilePath | None = None
    """A PEM file with the client certificate to present, and after it any intermediate ones."""
    tls_key: FilePath | None = None
    """A PEM file with that certificate's private key, which has no password."""
    api_key_env: Variable = "TEMPORAL_API_KEY"
    """The variable that holds an API key for `address`. The default one need not be set."""
    embedded: EmbeddedSettings = EmbeddedSettings()
    """The Temporal server that is started when there is no `address`."""

    @property
    def remote_address(self) -> str | None:
        return None if self.mode == "embedded" else self.address

    @property
    def tls_files(self) -> dict[str, Path]:
        files = {"tls_ca": self.tls_ca, "tls_cert": self.tls_cert, "tls_key": self.tls_key}
        return {key: path for key, path in files.items() if path}

    @property
    def use_tls(self) -> bool:
        if self.tls is not None:
            return self.tls
        return bool(self.remote_address and self.tls_files) or not self._on_this_machine

    @property
    def protects_secrets(self) -> bool:
        return self.use_tls or self._on_this_machine

    @property
    def _on_this_machine(self) -> bool:
        return not self.remote_address or is_loopback(split_bind(self.remote_address)[0])

    @field_validator("tls_ca", "tls_cert", "tls_key", mode="before")
    @classmethod
    def _not_pasted(cls, value: object) -> object:
        if isinstance(value, str) and "-----BEGIN" in value:
            raise ValueError("must be the path of a PEM file, and not what is in it.")
        return value

    @model_validator(mode="after")
    def _whole_certificate(self) -> Self:
        if bool(self.tls_cert) != bool(self.tls_key):
            raise ValueError("needs both tls_cert and tls_key, or neither. They may name the same file.")
        if self.tls is False and self.tls_files:
            raise ValueError(f"has tls = false, so it cannot use {', '.join(self.tls_files)}. Remove one.")
        return self

    @model_validator(mode="after")
    def _reachable_safely(self) -> Self:
        if self.mode == "remote" and not self.address:
            raise ValueError('has mode "remote" but no address. Add the server\'s "host:port".')
        if "api_key_env" in self.model_fields_set and not (self.protects_secrets or unset_in(self.address)):
            raise ValueError(
                "would send the secret of api_key_env to another machine without TLS. "
                "Remove tls = false, or api_key_env."
            )
        return self


class StoreSettings(Section):
    sqlite_path: FilePath | None = None
    """The SQLite file. By default it is `<id>.sqlite3` in the state folder."""
    url_env: Variable | None = None
    """The variable that holds a PostgreSQL URL, in place of `sqlite_path`."""

    @model_validator(mode="after")
    def _one_database(self) -> Self:
        self._refuse_both("sqlite_path", "url_env")
        return self


class HeartbeatSettings(Section):
    interval: Seconds = 30
    """How often the agent wakes stalled tasks and deletes expired ones. At least one second."""

    @field_validator("interval")
    @classmethod
    def _not_too_short(cls, seconds: float) -> float:
        if seconds < 1:
            raise ValueError('must be at least "1s".')
        return seconds


class RetentionSettings(Section):
    tasks: Seconds = 30 * 86400
    """How long a finished task is kept."""
    audit: Seconds = 400 * 86400
    """How long an entry of the audit record is kept."""


class ObservabilitySettings(Section):
    otlp_endpoint: BaseUrl | None = None
    """The base URL of a collector that takes OTLP over HTTP."""
    trace_file: FilePath | None = None
    """A file to append spans to."""
    service_name: Text | None = None
    """The `service.name` of spans and metrics."""
    log_level: Literal["DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL"] = "INFO"
    """The lowest level that is logged: `DEBUG`, `INFO`, `WARNING`, `ERROR` or `CRITICAL`."""
    capture_content: Flag = False
    """Whether spans include prompts, answers, tool arguments and tool results."""

    @field_validator("log_level", mode="before")
    @classmethod
    def _any_case(cls, level: object) -> object:
        return level.upper() if isinstance(level, str) else level
