"""The tables that name a model."""

import re
from typing import Annotated, Literal, Self

from pydantic import Field, JsonValue, Strict, field_validator, model_validator

from tiny_harness.config.document import MODEL_SECTIONS
from tiny_harness.config.section import Section
from tiny_harness.config.values import (
    BaseUrl,
    Count,
    HeaderName,
    Headers,
    ModelName,
    ObjectName,
    Seconds,
    Text,
    Variable,
)

PYTHON = "python"
"""What a model that is written in Python is called."""

_Rate = Annotated[float, Strict(), Field(ge=0, le=1e9)]
_OUR_FIELDS = ("model", "messages", "input", "instructions", "system", "tools", "stream")
_OUR_HEADERS = ("content-length", "content-type", "host", "transfer-encoding")
_FOR_PYTHON = {"factory", "timeout", "context_window_tokens", "price"}


class Price(Section):
    input: _Rate
    """Dollars for a million tokens of the prompt."""
    output: _Rate
    """Dollars for a million tokens of the reply, reasoning included."""
    cached_input: _Rate | None = None
    """Dollars for a million tokens that are read from the provider's cache. By default, as `input`."""
    cache_write: _Rate | None = None
    """Dollars for a million tokens that are written to that cache. By default, as `input`."""


class ModelOptions(Section):
    """What the three model tables share."""

    models: tuple[ModelName, ...] = ()
    """Other models that a participant may choose with `/model`."""
    reasoning_effort: Text | None = None
    """How hard a reasoning model thinks, in the provider's terms, such as `low` or `high`."""
    temperature: Annotated[float, Strict(), Field(ge=0, le=2)] | None = None
    """How much the replies vary. By default it is not sent."""
    top_p: Annotated[float, Strict(), Field(ge=0, le=1)] | None = None
    """The share of the likeliest tokens that the model draws from. By default it is not sent."""
    timeout: Seconds = 120
    """The longest silence before or within a reply. For a Python model, the limit of the whole call."""
    max_output_tokens: Count | None = None
    """The most tokens in one reply, reasoning included. Anthropic gets 16,000 by default."""
    context_window_tokens: Count = 128_000
    """The size of the model's context window, which decides when a conversation is compacted."""
    extra_body: dict[str, JsonValue] = {}
    """Fields that are merged into the JSON of each request."""
    headers: Headers = {}
    """Headers that are not secret, sent with each request."""
    headers_env: dict[HeaderName, Variable] = {}
    """Secret headers, each with the variable that holds its whole value."""
    price: Price | None = None
    """What the model costs, if the price list that comes with tiny-harness lacks it or has it wrong."""
    prices: dict[ModelName, Price] = {}
    """A price for each of `models`, by name."""

    @field_validator("extra_body")
    @classmethod
    def _leaves_the_conversation(cls, body: dict[str, JsonValue]) -> dict[str, JsonValue]:
        if ours := [key for key in _OUR_FIELDS if key in body]:
            raise ValueError(f"cannot set {', '.join(ours)}, which the agent writes itself. Remove it.")
        return body

    @field_validator("headers", "headers_env")
    @classmethod
    def _leaves_the_framing(cls, headers: dict[str, str]) -> dict[str, str]:
        if ours := [name for name in headers if name.lower() in _OUR_HEADERS]:
            raise ValueError(f"cannot set {', '.join(ours)}, which the agent writes itself. Remove it.")
        return headers

    @model_validator(mode="after")
    def _prices_are_of_models(self) -> Self:
        if strays := [name for name in self.prices if name not in self.models]:
            raise ValueError(f"has prices for {', '.join(strays)}, which models does not list.")
        return self


class ProviderSettings(ModelOptions):
    model: ModelName
    """The model to call."""
    base_url: BaseUrl | None = None
    """A compatible server to call in place of the provider's own."""
    api_key_env: Variable
    query: dict[Text, str] = {}
    """Parameters that are not secret, added to the URL of each request."""

    @property
    def default_model(self) -> str:
        return self.model

    @model_validator(mode="after")
    def _protect_key(self) -> Self:
        if "api_key_env" in self.model_fields_set:
            self._refuse_in_clear("api_key_env", self.base_url)
        if self.headers_env:
            self._refuse_in_clear("headers_env", self.base_url)
        return self


class OpenAISettings(ProviderSettings):
    api_key_env: Variable = "OPENAI_API_KEY"
    """The variable that holds the API key. With a `base_url`, the default one need not be set."""
    api: Literal["responses", "chat_completions"] | None = None
    """Which API to speak: `responses` by default, or `chat_completions` when there is a `base_url`."""


class AnthropicSettings(ProviderSettings):
    api_key_env: Variable = "ANTHROPIC_API_KEY"
    """The variable that holds the API key. With a `base_url`, the default one need not be set."""


class ModelSettings(ModelOptions):
    factory: ObjectName | None = None
    """A function or class that takes no arguments and returns the model: `file.py:name` or `module:name`."""
    name: ModelName | None = None
    """A model such as `bedrock:NAME`, in place of `factory`. It needs the `providers` extra."""

    @property
    def default_model(self) -> str:
        return self.name or PYTHON

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        self._refuse_both("factory", "name")
        if not self.name and (unused := sorted(self.model_fields_set - _FOR_PYTHON - {"name"})):
            raise ValueError(f"cannot use {', '.join(unused)} without a name. A Python model sets its own.")
        if self.name and not all(re.fullmatch(r"[\w/-]+:\S+", name) for name in (self.name, *self.models)):
            raise ValueError('needs the provider in each model\'s name, such as "bedrock:NAME".')
        return self


ModelTable = OpenAISettings | AnthropicSettings | ModelSettings


class FallbackSettings(Section):
    openai: OpenAISettings | None = None
    """A model from OpenAI, or from any server that speaks its API."""
    anthropic: AnthropicSettings | None = None
    """A model from Anthropic, or from any server that speaks its API."""
    model: ModelSettings | None = None
    """A model of another provider, or one written in Python."""

    @property
    def table(self) -> ModelTable:
        return next(filter(None, (self.openai, self.anthropic, self.model)))

    @model_validator(mode="after")
    def _one_model(self) -> Self:
        if sum(getattr(self, name) is not None for name in MODEL_SECTIONS) != 1:
            raise ValueError('needs one of openai, anthropic and model, such as openai = { model = "NAME" }.')
        if self.model and not (self.model.factory or self.model.name):
            raise ValueError("needs a factory or a name in its model.")
        if self.table.models:
            raise ValueError("cannot have models, as /model chooses only the first model. Remove it.")
        return self


def section_of(table: ModelTable) -> str:
    if isinstance(table, ModelSettings):
        return "model"
    return "openai" if isinstance(table, OpenAISettings) else "anthropic"
