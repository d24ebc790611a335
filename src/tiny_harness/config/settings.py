"""Every setting of one agent."""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Self
from urllib.parse import unquote

from pydantic import (
    Field,
    ModelWrapValidatorHandler,
    PrivateAttr,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from tiny_harness.config.addresses import database_passwords, local_url, protects_secrets
from tiny_harness.config.agent import (
    AgentSettings,
    BudgetSettings,
    CardSettings,
    ContextSettings,
    McpSettings,
    PeerSettings,
    RetriesSettings,
    ToolSettings,
)
from tiny_harness.config.approvals import ApprovalSettings
from tiny_harness.config.document import (
    MODEL_SECTIONS,
    Table,
    is_table,
    override,
    pasted_secrets,
    read_document,
)
from tiny_harness.config.models import (
    AnthropicSettings,
    FallbackSettings,
    ModelSettings,
    ModelTable,
    OpenAISettings,
    ProviderSettings,
    section_of,
)
from tiny_harness.config.origin import Origin
from tiny_harness.config.problems import Explainer
from tiny_harness.config.schedules import ScheduleSettings
from tiny_harness.config.secret_names import SECRET_NAME
from tiny_harness.config.section import Section
from tiny_harness.config.service import (
    HeartbeatSettings,
    ObservabilitySettings,
    RetentionSettings,
    ServerSettings,
    StoreSettings,
    TemporalSettings,
)
from tiny_harness.config.values import FilePath, PluginName, ServerName
from tiny_harness.errors import ConfigError

_NO_MODEL = (
    'has no model. Add [openai] or [anthropic] with model = "NAME", or [model] with a factory or a name.'
)
_UPLOAD_BYTES = 32 * 1024 * 1024
# What the manuals of local model servers tell their users to export.
_PLACEHOLDER_KEYS = ("none", "empty", "dummy", "unused", "not-needed", "ollama", "lm-studio")
_PASTED = (
    "looks like a secret, and secrets never stand in a file. "
    "Export it, and name the variable in api_key_env, headers_env, token_env or env_from."
)


def _names_a_model(document: Table) -> bool:
    """Only code can bring the model for a [model] that has just a price or limits."""
    if is_table(table := document.get("model")):
        return "factory" in table or "name" in table
    return any(name in document for name in MODEL_SECTIONS)


class Settings(Section):
    """One agent's settings, from `Settings.load(path)` or from keywords. Mistakes raise ConfigError."""

    plugins: tuple[PluginName, ...] = ()
    """Agent Plugins folders to load, and `Plugin`s written in Python, as `file.py:name` or `module:name`."""
    state_dir: FilePath = Field(default=None, validate_default=True)  # pyright: ignore[reportAssignmentType]
    """The state folder. By default it is `$STATE_DIRECTORY`, else `./.tiny-harness`."""
    agent: AgentSettings = AgentSettings()
    """Who the agent is."""
    card: CardSettings = CardSettings()
    """The A2A agent card."""
    openai: OpenAISettings | None = None
    """A model from OpenAI, or from any server that speaks its API."""
    anthropic: AnthropicSettings | None = None
    """A model from Anthropic, or from any server that speaks its API."""
    model: ModelSettings | None = None
    """A model of another provider, or one written in Python."""
    fallback: tuple[FallbackSettings, ...] = ()
    """The models that take a step, in this order, when those before them are down. Each has one model."""
    mcp: dict[ServerName, McpSettings] = {}
    """MCP servers whose tools the agent gets, one table for each."""
    tools: ToolSettings = ToolSettings()
    """Python tools, and the rules for all tools."""
    approvals: ApprovalSettings = ApprovalSettings()
    """How approvers hear of new requests."""
    agents: tuple[PeerSettings, ...] = ()
    """The agents that this one may delegate to."""
    schedules: tuple[ScheduleSettings, ...] = ()
    """Tasks that the agent starts by itself, at set times."""
    budget: BudgetSettings = BudgetSettings()
    """Limits for each task. A task that runs out fails."""
    retries: RetriesSettings = RetriesSettings()
    """What happens after a failure that may pass."""
    context: ContextSettings = ContextSettings()
    """Long conversations."""
    server: ServerSettings = ServerSettings()
    """The agent's HTTP interface."""
    temporal: TemporalSettings = TemporalSettings()
    """The Temporal server that runs the tasks."""
    store: StoreSettings = StoreSettings()
    """The database that holds messages, transcripts and results."""
    heartbeat: HeartbeatSettings = HeartbeatSettings()
    """Periodic upkeep."""
    retention: RetentionSettings = RetentionSettings()
    """When stored content is deleted."""
    o11y: ObservabilitySettings = ObservabilitySettings()
    """Logs, traces and metrics."""

    _origin: Origin = PrivateAttr(default_factory=Origin)

    if TYPE_CHECKING:

        def __init__(self, **sections: object) -> None: ...

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        env: Mapping[str, str] | None = None,
        overrides: Table | None = None,
        *,
        require_secrets: bool = True,
    ) -> Self:
        """Read a TOML file. `env` stands in for the environment. ConfigError lists every problem."""
        label = os.fspath(path)
        source = Path(os.path.abspath(path))
        try:
            written = read_document(source)
        except ValueError as error:
            raise ConfigError(f"{label} {error}") from None
        document = override(written, overrides or {})
        problems = [] if _names_a_model(document) else [f"{label} {_NO_MODEL}"]
        origin = Origin(source, label, os.environ if env is None else env, require_secrets)
        try:
            settings = cls.model_validate(document, context=origin)
        except ConfigError as error:
            settings, found = None, error.problems
        else:
            found = settings.missing_secrets() if require_secrets else []
        for location in pasted_secrets(written):
            place = f"{label}: {Explainer(cls).place(location)} "
            if not any(problem.startswith(place) for problem in found):
                problems.append(place + _PASTED)
        if settings is None or problems or found:
            raise ConfigError(*found, *problems)
        return settings

    def replace(self, overrides: Table) -> Self:
        """A copy with `overrides` merged in, as `load` merges them."""
        document = override(self.model_dump(exclude_unset=True), overrides)
        return self.model_validate(document, context=self._origin)

    @property
    def source(self) -> Path | None:
        return self._origin.source

    @property
    def label(self) -> str:
        """What messages call these settings."""
        return self._origin.label or self.agent.id

    @property
    def name(self) -> str:
        return self.card.name or self.agent.name or self.agent.id.replace("-", " ").capitalize()

    @property
    def description(self) -> str:
        return self.card.description or self.agent.description or f"The {self.agent.id} agent."

    @property
    def instructions(self) -> str:
        return self.agent.prompt

    @property
    def provider(self) -> OpenAISettings | AnthropicSettings | None:
        return self.openai or self.anthropic

    @property
    def model_tables(self) -> list[ModelTable]:
        """The first model's, and then each fallback's."""
        return [self.provider or self.model or ModelSettings(), *(entry.table for entry in self.fallback)]

    def model_place(self, position: int) -> str:
        """What messages call one of `model_tables`."""
        section = section_of(self.model_tables[position])
        return f"[[fallback]] #{position} {section}" if position else f"[{section}]"

    @property
    def plugin_folders(self) -> list[Path]:
        return [each for each in self.plugins if isinstance(each, Path)]

    @property
    def python_plugins(self) -> list[str]:
        return [each for each in self.plugins if isinstance(each, str)]

    @property
    def base_url(self) -> str:
        return self.server.base_url or local_url(self.server.bind)

    @property
    def max_upload_bytes(self) -> int:
        """Of a request with its files."""
        is_raised = self.agent.accepts and "max_request_bytes" not in self.server.model_fields_set
        return _UPLOAD_BYTES if is_raised else self.server.max_request_bytes

    @property
    def task_queue(self) -> str:
        return self.temporal.task_queue or self.agent.id

    @property
    def sqlite_path(self) -> Path:
        return self.store.sqlite_path or self.state_dir / f"{self.agent.id}.sqlite3"

    @property
    def embedded(self) -> bool:
        return self.temporal.remote_address is None

    @property
    def temporal_database(self) -> Path:
        return self.temporal.embedded.database_path or self.state_dir / "temporal.db"

    @property
    def model_key(self) -> str | None:
        """The key to send. One that just happens to be exported never crosses a network in the clear."""
        return self.provider and self.key_for(self.provider)

    def key_for(self, provider: ProviderSettings) -> str | None:
        """A key that a table does not name is the first model's. It is not for another server."""
        if url := provider.base_url:
            may_borrow = provider is self.provider and not provider.headers_env
            if not (protects_secrets(url) and (may_borrow or "api_key_env" in provider.model_fields_set)):
                return None
        return self.secret(provider.api_key_env)

    @property
    def temporal_key(self) -> str | None:
        """The key to send, by the same rule as `model_key`."""
        if self.embedded or not self.temporal.protects_secrets:
            return None
        return self.secret(self.temporal.api_key_env)

    def secret(self, name: str) -> str | None:
        """The environment variable, else the file of that name in `$CREDENTIALS_DIRECTORY`."""
        return self._origin.secret(name)

    def secrets(self) -> set[str]:
        """Every value that must be kept out of logs, spans and answers."""
        values = {self.secret(name) for _, name, _ in self._named_secrets()}
        for table in self.model_tables:
            key = self.secret(table.api_key_env) if isinstance(table, ProviderSettings) else None
            if key and key.lower() in _PLACEHOLDER_KEYS:
                values.discard(key)  # Redacting it would garble every tool result that has the word.
            values.update((self.secret(name) or "").rpartition(" ")[2] for name in table.headers_env.values())
        if self.store.url_env:
            passwords = database_passwords(self.secret(self.store.url_env) or "")
            values.update(passwords, map(unquote, passwords))
        for target in (*self.mcp.values(), *self.agents, *self.model_tables):
            # Code may give a secret header, though a file may not. Its last word is the credential.
            values.update(v.rpartition(" ")[2] for k, v in target.headers.items() if SECRET_NAME.search(k))
        return {value for value in values if value}

    def missing_secrets(self) -> list[str]:
        return [
            f"{self.label}: {place} needs {name}, which is not set. "
            "Export it, or put it in a file of that name in $CREDENTIALS_DIRECTORY."
            for place, name, required in self._named_secrets()
            if required and self.secret(name) is None
        ]

    def _named_secrets(self) -> Iterator[tuple[str, str, bool]]:
        """Where each secret is named, its name, and whether it has to exist."""
        for position, table in enumerate(self.model_tables):
            place = self.model_place(position)
            if isinstance(table, ProviderSettings):
                yield place, table.api_key_env, not table.base_url or "api_key_env" in table.model_fields_set
            yield from ((f"{place} headers_env", variable, True) for variable in table.headers_env.values())
        required = not self.embedded and "api_key_env" in self.temporal.model_fields_set
        yield "[temporal] api_key_env", self.temporal.api_key_env, required
        if self.store.url_env:
            yield "[store] url_env", self.store.url_env, True
        if self.approvals.secret_env:
            yield "[approvals] secret_env", self.approvals.secret_env, True
        for name, server in self.mcp.items():
            yield from ((f"[mcp.{name}] env_from", variable, True) for variable in server.env_from)
            if server.token_env:
                yield f"[mcp.{name}] token_env", server.token_env, True
        for number, peer in enumerate(self.agents, 1):
            if peer.token_env:
                yield f"[[agents]] #{number} token_env", peer.token_env, True

    @field_validator("state_dir", mode="before")
    @classmethod
    def _default_state_dir(cls, value: object, info: ValidationInfo) -> object:
        # systemd joins several state directories with colons.
        given = Origin.of(info).env.get("STATE_DIRECTORY", "").partition(":")[0]
        return Path(given or ".tiny-harness") if value is None else value

    @field_validator("agents", "schedules")
    @classmethod
    def _distinct_ids(
        cls, entries: Sequence[PeerSettings | ScheduleSettings]
    ) -> Sequence[PeerSettings | ScheduleSettings]:
        ids = [entry.id for entry in entries]
        if repeated := sorted({each for each in ids if ids.count(each) > 1}):
            raise ValueError(f"lists {', '.join(repeated)} more than once. Keep one entry for each id.")
        return entries

    @model_validator(mode="wrap")
    @classmethod
    def _explain(cls, data: object, validate: ModelWrapValidatorHandler[Self], info: ValidationInfo) -> Self:
        if not is_table(data):
            return validate(data)
        origin = Origin.of(info)
        prefix = f"{origin.label or 'Settings'}: "
        models = [f"[{name}]" for name in MODEL_SECTIONS if data.get(name) is not None]
        problems = [f"{prefix}{' and '.join(models)} each name a model. Keep one."] if len(models) > 1 else []
        try:
            settings = validate(data)
        except ValidationError as error:
            problems += [prefix + line for line in Explainer(cls).explain(error.errors())]
            if origin.require_secrets:
                # The sound sections may still lack secrets, which should not take a second run to find.
                broken = {detail["loc"][0] for detail in error.errors()}
                sound = validate({key: value for key, value in data.items() if key not in broken})
                sound._origin = origin
                problems += sound.missing_secrets()
            raise ConfigError(*problems) from None
        if problems:
            raise ConfigError(*problems)
        settings._origin = origin
        return settings
