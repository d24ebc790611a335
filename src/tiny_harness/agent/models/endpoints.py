"""Where each provider is, and the headers that a request to it carries."""

import os
from collections.abc import Mapping
from typing import NamedTuple
from urllib.parse import urlencode, urlsplit

from tiny_harness.agent.models import chat_completions, messages, responses
from tiny_harness.agent.models.dialect import Dialect
from tiny_harness.config.models import OpenAISettings, ProviderSettings

_COMMON = {"content-type": "application/json", "accept": "application/json", "user-agent": "tiny-harness"}
_CREDENTIALS = ("authorization", "x-api-key")


class Endpoint(NamedTuple):
    dialect: Dialect
    url: str
    headers: dict[str, str]


def endpoint_of(settings: ProviderSettings, key: str | None, headers: Mapping[str, str]) -> Endpoint:
    """The variables of a provider's SDK may hold secrets, so only that provider's own host gets them."""
    usual = _openai(settings, key) if isinstance(settings, OpenAISettings) else _anthropic(settings, key)
    url = f"{usual.url}?{urlencode(settings.query)}" if settings.query else usual.url
    return Endpoint(
        usual.dialect, url, usual.headers | {name.lower(): value for name, value in headers.items()}
    )


def _openai(settings: OpenAISettings, key: str | None) -> Endpoint:
    api = settings.api or ("chat_completions" if settings.base_url else "responses")
    dialect: Dialect = responses if api == "responses" else chat_completions
    url = (settings.base_url or "https://api.openai.com/v1") + dialect.PATH
    headers = _COMMON | {"authorization": f"Bearer {key}" if key else ""}
    if _is_at(url, "api.openai.com"):
        headers["openai-organization"] = os.environ.get("OPENAI_ORG_ID", "")
        headers["openai-project"] = os.environ.get("OPENAI_PROJECT_ID", "")
        headers |= _headers_in("OPENAI_CUSTOM_HEADERS")
    return Endpoint(dialect, url, {name: value for name, value in headers.items() if value})


def _anthropic(settings: ProviderSettings, key: str | None) -> Endpoint:
    url = (settings.base_url or "https://api.anthropic.com").removesuffix("/v1") + messages.PATH
    headers = _COMMON | {"x-api-key": key or "", "anthropic-version": messages.VERSION}
    if _is_at(url, "api.anthropic.com"):
        headers |= _headers_in("ANTHROPIC_CUSTOM_HEADERS")
    return Endpoint(messages, url, {name: value for name, value in headers.items() if value})


def _is_at(url: str, host: str) -> bool:
    """A subdomain counts, since regional hosts look like `eu.api.openai.com`."""
    parts = urlsplit(url)
    return parts.scheme == "https" and f".{parts.hostname}".endswith(f".{host}")


def _headers_in(variable: str) -> dict[str, str]:
    """One `Name: value` a line. The key always comes from the agent's own settings."""
    lines = (line.partition(":") for line in os.environ.get(variable, "").splitlines())
    headers = {name.strip().lower(): value.strip() for name, _, value in lines}
    return {name: value for name, value in headers.items() if name not in _CREDENTIALS}
