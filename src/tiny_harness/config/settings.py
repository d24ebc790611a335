"""Every setting of one agent."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Self

from pydantic import (
    Field,
    ModelWrapValidatorHandler,
    PrivateAttr,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from tiny_harness.config.addresses import local_url, protects_secrets
from tiny_harness.config.agent import (
    AgentSettings,
    BudgetSettings,
    ContextSettings,
    McpSettings,
    PeerSettings,
    RetriesSettings,
    ToolSettings,
)
from tiny_harness.config.approvals import ApprovalSettings
from tiny_harness.config.card import CardSettings
from tiny_harness.config.certificates import certificate_problems
from tiny_harness.config.document import (
    MODEL_SECTIONS,
    Table,
    is_table,
    override,
    pasted_secrets,
)
from tiny_harness.config.files import TOO_DEEP, as_layers, read_chain
from tiny_harness.config.layers import Layer, Layers
from tiny_harness.config.models import (
    AnthropicSettings,
    FallbackSettings,
    ModelSettings,
    ModelTable,
    OpenAISettings,
    ProviderSettings,
    section_of,
)
from tiny_harness.config.needs import redacted_values, unset_secrets, unset_variables
from tiny_harness.config.origin import Origin
from tiny_harness.config.problems import Explainer
from tiny_harness.config.schedules import ScheduleSettings
from tiny_harness.config.section import Section
from tiny_harness.config.service import (
    HeartbeatSettings,
    ObservabilitySettings,
    RetentionSettings,
    ServerSettings,
    StoreSettings,
    TemporalSettings,
)
from tiny_harness.config.values import FilePath, PluginName, ServerName, Text
from tiny_harness.errors import ConfigError

_NO_MODEL = (
    'has no model. Add [openai] or [anthropic] with model = "NAME", or [model] with a factory or a name.'
)
_UPLOAD_BYTES = 32 * 1024 * 1024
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

    extends: Text | None = None
    """The path of a file of shared settings. This file's own keys take precedence."""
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
    """The models to try, in this order, when the agent's own is down. Each entry names one."""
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
    """What happens after a temporary failure."""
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
        """Read a TOML file and its bases. `env` stands in for the environment. Raises ConfigError."""
        chain = read_chain(path)
        label = chain[0].label
        origin = Origin(chain[0].path, label, os.environ if env is None else env, require_secrets)
        layers = as_layers(chain, cls, origin.secret).plus(Layer(label, overrides or {}))
        try:
            document = layers.merged
        except RecursionError:
            raise ConfigError(f"{label} {TOO_DEEP}") from None
        problems = [] if _names_a_model(document) else [f"{label} {_NO_MODEL}"]
        try:
            settings = cls.model_validate(document, context=dataclasses.replace(origin, layers=layers))
        except ConfigError as error:
            settings, found = None, error.problems
        else:
            found = [*settings.missing_secrets(), *certificate_problems(settings)] if require_secrets else []
        for file in chain:
            for location in pasted_secrets(file.written):
                place = f"{file.label}: {Explainer(cls).place(location)} "
                if not any(problem.startswith(place) for problem in found):
                    problems.append(place + _PASTED)
        if settings is None or problems or found:
            raise ConfigError(*found, *problems)
        return settings

    def replace(self, overrides: Table) -> Self:
        """A copy with `overrides` merged in, as `load` merges them."""
        document, origin = override(self.model_dump(exclude_unset=True), overrides), self._origin
        if origin.label:
            origin = dataclasses.replace(origin, layers=origin.layers.plus(Layer(origin.label, overrides)))
        return self.model_validate(document, context=origin)

    @property
    def layers(self) -> Layers:
        """What was merged into these settings. Empty unless they come from a file."""
        return self._origin.layers

    def label_of(self, *key: str | int) -> str:
        """What messages call the file that has a key, such as `label_of("temporal", "address")`."""
        return source.label if (source := self.layers.source_of(key)) else self.label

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
        return redacted_values(self)

    def missing_secrets(self) -> list[str]:
        """A line for each secret and each `${NAME}` that the agent needs and lacks."""
        return [*unset_variables(self), *unset_secrets(self)]

    @field_validator("extends")
    @classmethod
    def _only_in_a_file(cls, base: str | None) -> None:
        if base is not None:  # A file's is gone by now.
            raise ValueError("works only in a file. In Python, use Settings.load(base, overrides=...).")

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
        label, problems = origin.label or "Settings", list[str]()
        if len(models := [name for name in MODEL_SECTIONS if data.get(name) is not None]) > 1:
            source, headers = (
                origin.layers.source_of((models[0],)),
                " and ".join(f"[{name}]" for name in models),
            )
            problems.append(f"{source.label if source else label}: {headers} each name a model. Keep one.")
        try:
            settings = validate(data)
        except ValidationError as error:
            problems += Explainer(cls).explain(error.errors(), origin.layers, label)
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
