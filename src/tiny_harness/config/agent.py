"""The tables that say what an agent is and does: its name, model, tools, peers and limits."""

import hashlib
from typing import Annotated, Literal, Self

from pydantic import Field, PrivateAttr, Strict, ValidationInfo, field_validator, model_validator

from tiny_harness.config.approvals import ApprovalRule
from tiny_harness.config.document import is_table, with_dotted_keys
from tiny_harness.config.origin import Origin, read_text
from tiny_harness.config.section import Section
from tiny_harness.config.values import (
    AgentId,
    BoundSource,
    Count,
    Dollars,
    FilePath,
    Flag,
    Headers,
    MediaTypes,
    ObjectName,
    ObjectOrSchema,
    Seconds,
    Text,
    Url,
    Variable,
)


class AgentSettings(Section):
    id: AgentId = "tiny-harness"
    """Names the agent in its URL, its logs and its stored state. A new id starts with no tasks."""
    name: Text | None = None
    """The name that people see. By default it is made from `id`."""
    description: Text | None = None
    """What the agent is for. Other agents read it to decide when to delegate."""
    instructions: str | None = None
    """The system prompt."""
    instructions_file: FilePath | None = None
    """A UTF-8 file that holds the system prompt, in place of `instructions`."""
    accepts: tuple[MediaTypes, ...] = ()
    """The media types of the files that a message may hold, such as `image/*`."""
    output: ObjectOrSchema | None = None
    """The shape of the answer: a type that pydantic reads, as `file.py:Name`, or a JSON Schema file."""
    commands: tuple[Literal["help", "status", "model", "effort"], ...] = ("help", "status", "model", "effort")
    """The built-in slash commands to keep. A command that is left out goes to the model as text."""

    _prompt: str = PrivateAttr("")

    @property
    def prompt(self) -> str:
        return self._prompt

    @model_validator(mode="after")
    def _read_prompt(self) -> Self:
        self._refuse_both("instructions", "instructions_file")
        path = self.instructions_file
        try:
            self._prompt = read_text(path) if path else self.instructions or ""
        except ValueError as error:
            raise ValueError(f"instructions_file {path} {error}") from None
        return self


class McpSettings(Section):
    command: Text | None = None
    """The program to launch, which speaks MCP on stdio. `python` means the agent's own interpreter."""
    args: tuple[str, ...] = ()
    """The program's arguments."""
    cwd: FilePath | None = Field(default=None, validate_default=True)
    """The program's working directory. By default it is the settings file's folder."""
    env: dict[str, str] = {}
    """Environment variables for the program that are not secret."""
    env_from: tuple[Variable, ...] = ()
    """Secret variables to pass on to the program."""
    url: Url | None = None
    """The address of a Streamable HTTP server, in place of `command`."""
    headers: Headers = {}
    """Headers that are not secret, sent with each request to `url`."""
    token_env: Variable | None = None
    """The variable that holds a Bearer token for `url`."""
    token_from: ObjectName | None = None
    """A function that takes a `ToolUse` and returns the Bearer token for that call, such as the user's."""
    share_user: Flag = True
    """Whether each call's `_meta` says who the user is."""
    timeout: Seconds = 60
    """The time limit of one request to the server."""

    @field_validator("cwd", mode="before")
    @classmethod
    def _beside_the_file(cls, value: object, info: ValidationInfo) -> object:
        return "." if value is None and info.data.get("command") and Origin.of(info).source else value

    @model_validator(mode="after")
    def _one_transport(self) -> Self:
        self._refuse_both("command", "url")
        if not self.command and not self.url:
            raise ValueError("needs a command to launch or a url to connect to.")
        unused = ("args", "cwd", "env", "env_from") if self.url else ("headers", "token_env", "token_from")
        if keys := [key for key in unused if getattr(self, key)]:
            raise ValueError(f"cannot use {', '.join(keys)} with a {'url' if self.url else 'command'}.")
        for key in ("token_env", "token_from"):
            if getattr(self, key):
                self._refuse_in_clear(key, self.url)
        return self


class ToolSettings(Section):
    python: tuple[ObjectName, ...] = ()
    """Python functions to offer as tools, each as `file.py:name` or `module:name`."""
    builtin: tuple[Literal["sleep"], ...] = ()
    """Built-in tools to turn on. `sleep` lets the model wait for up to a year."""
    allow: tuple[Text, ...] | None = None
    """Globs of the only tools that the model may use. By default it may use all."""
    approve: tuple[Text, ...] = ()
    """Globs of the tools that run only after the user approves the call. Rules in `approval` come first."""
    approval: tuple[ApprovalRule, ...] = ()
    """Rules that make a call wait for a person's approval. The first that matches decides."""
    bind: dict[Text, BoundSource] = {}
    """Parameters that are hidden from the model and filled in, such as `customer_id = "user.id"`."""
    idempotent: tuple[Text, ...] = ()
    """Globs of the tools that are safe to call again after an interruption."""
    verify: dict[Text, ObjectName] = {}
    """A check for each tool: the function that finds out whether an interrupted call took effect."""
    deferred: dict[Text, Seconds] = {}
    """Tools whose result is posted later, with the longest wait for each, such as `estimate = "7d"`."""
    trust_annotations: Flag = True
    """Whether a tool also counts as idempotent when its MCP server says that it is, or that it only reads."""
    max_result_bytes: Count = 64 * 1024
    """A longer result is cut, with a notice to the model."""
    timeout: Seconds = 300
    """The time limit of one call to a Python tool, hook, check, screen or slash command."""

    @property
    def rules_digest(self) -> str:
        """Of all the approval rules in their order, since a new one may come before a request's own."""
        rules = [(rule.digest, (rule.when or "").rpartition("/")[2]) for rule in self.approval]
        return hashlib.sha256(repr((rules, self.approve)).encode()).hexdigest()[:16]

    @field_validator("verify", "deferred", mode="before")
    @classmethod
    def _qualified_names(cls, table: object) -> object:
        return with_dotted_keys(table) if is_table(table) else table


class PeerSettings(Section):
    id: AgentId
    """The peer's id. The model gets a tool named after it."""
    url: Url | None = None
    """The peer's base URL or the URL of its card. An agent in the same process needs none."""
    token_env: Variable | None = None
    """The variable that holds a Bearer token for the peer."""
    headers: Headers = {}
    """Headers that are not secret, sent with each request to the peer."""
    updates: Literal["auto", "follow", "off"] = "auto"
    """How to learn of a delegated task's progress: `auto`, `follow` or `off`."""
    follow_interval: Seconds = 5
    """The base time between polls of a delegated task. Polls slow down while nothing changes."""
    share_user: Flag | None = None
    """Whether the peer is told who the user is. By default only an agent in the same process is."""

    @model_validator(mode="after")
    def _protect_token(self) -> Self:
        if self.token_env:
            self._refuse_in_clear("token_env", self.url)
        return self


class BudgetSettings(Section):
    max_steps: Count = 25
    """The most model calls that one task may make."""
    max_tokens: Count | None = None
    """The most input and output tokens that one task may use, with all that it delegates."""
    max_cost: Dollars | None = None
    """The most dollars that one task may spend on models, with all that it delegates."""
    daily_cost_per_user: Dollars | None = None
    """The most dollars that one user's tasks may spend in a day, which begins at midnight UTC."""
    max_depth: Annotated[int, Strict(), Field(ge=0, le=100)] = 5
    """The longest chain of delegations."""
    deadline: Seconds | None = None
    """How long one task may take."""

    @property
    def limits_cost(self) -> bool:
        return self.max_cost is not None or self.daily_cost_per_user is not None


class RetrySettings(Section):
    initial_interval: Seconds = 1
    """The wait before the first retry."""
    backoff_coefficient: Annotated[float, Strict(), Field(ge=1, le=100)] = 2
    """Each wait is this many times the one before."""
    maximum_interval: Seconds = 60
    """The longest wait."""
    maximum_attempts: Count = 5
    """How many attempts to make, the first included."""

    @model_validator(mode="after")
    def _intervals_grow(self) -> Self:
        if self.initial_interval > self.maximum_interval:
            raise ValueError("has an initial_interval longer than its maximum_interval. Raise the maximum.")
        return self


class RetriesSettings(Section):
    default: RetrySettings = RetrySettings()
    """Retries of model calls, idempotent tools, checks and the first contact with a peer."""
    model_rest: Seconds = 30
    """How long a model that failed is tried after its fallbacks, unless its provider names a time."""


class ContextSettings(Section):
    compaction_fraction: Annotated[float, Strict(), Field(gt=0, le=1)] = 0.75
    """Older turns are summarised when the prompt fills this share of the context window."""
