"""What an agent's settings need from the environment: secrets, and the variables in `${NAME}`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import unquote

from tiny_harness.config.addresses import database_passwords
from tiny_harness.config.document import Location, leaves, value_at
from tiny_harness.config.layers import Source
from tiny_harness.config.models import ProviderSettings, section_of
from tiny_harness.config.problems import Explainer
from tiny_harness.config.secret_names import SECRET_NAME
from tiny_harness.config.variables import unset_in

if TYPE_CHECKING:
    from tiny_harness.config.settings import Settings

# What the manuals of local model servers tell their users to export.
_PLACEHOLDER_KEYS = ("none", "empty", "dummy", "unused", "not-needed", "ollama", "lm-studio")


class _Secret(NamedTuple):
    variable: str
    location: Location
    required: bool = True


def redacted_values(settings: "Settings") -> set[str]:
    secret = settings.secret
    values = {secret(each.variable) for each in _named_secrets(settings)} | settings.layers.secrets
    for table in settings.model_tables:
        key = secret(table.api_key_env) if isinstance(table, ProviderSettings) else None
        if key and key.lower() in _PLACEHOLDER_KEYS:
            values.discard(key)  # Redacting it would garble every tool result that has the word.
        values.update((secret(name) or "").rpartition(" ")[2] for name in table.headers_env.values())
    if settings.store.url_env:
        passwords = database_passwords(secret(settings.store.url_env) or "")
        values.update(passwords, map(unquote, passwords))
    for target in (*settings.mcp.values(), *settings.agents, *settings.model_tables):
        # Code may give a secret header, though a file may not. Its last word is the credential.
        values.update(v.rpartition(" ")[2] for k, v in target.headers.items() if SECRET_NAME.search(k))
    return {value for value in values if value}


def unset_secrets(settings: "Settings") -> list[str]:
    return [
        f"{_where(settings, location)} needs {name}, which is not set. "
        "Export it, or put it in a file of that name in $CREDENTIALS_DIRECTORY."
        for name, location, required in _named_secrets(settings)
        if required and settings.secret(name) is None
    ]


def unset_variables(settings: "Settings", *table: str) -> list[str]:
    """A line for each `${NAME}` without a value, in that table or in all."""
    return [
        f"{_where(settings, location)} needs {name}, which is not set. "
        f"Export it, or give a default as in ${{{name}:-VALUE}}."
        for location, value in leaves(value_at(settings.model_dump(exclude_unset=True), table), table)
        for name in unset_in(value)
    ]


def _where(settings: "Settings", location: Location) -> str:
    source = settings.layers.source_of(location) or Source(settings.label, location)
    return f"{source.label}: {Explainer(type(settings)).place(source.location)}"


def _named_secrets(settings: "Settings") -> Iterator[_Secret]:
    for position, table in enumerate(settings.model_tables):
        at = ("fallback", position - 1, section_of(table)) if position else (section_of(table),)
        if isinstance(table, ProviderSettings):
            is_named = "api_key_env" in table.model_fields_set
            yield _Secret(table.api_key_env, at, is_named or not table.base_url)
        yield from (_Secret(variable, (*at, "headers_env")) for variable in table.headers_env.values())
    temporal = settings.temporal
    required = not settings.embedded and "api_key_env" in temporal.model_fields_set
    yield _Secret(temporal.api_key_env, ("temporal", "api_key_env"), required)
    if settings.store.url_env:
        yield _Secret(settings.store.url_env, ("store", "url_env"))
    if settings.approvals.secret_env:
        yield _Secret(settings.approvals.secret_env, ("approvals", "secret_env"))
    for name, server in settings.mcp.items():
        yield from (_Secret(variable, ("mcp", name, "env_from")) for variable in server.env_from)
        if server.token_env:
            yield _Secret(server.token_env, ("mcp", name, "token_env"))
    for index, peer in enumerate(settings.agents):
        if peer.token_env:
            yield _Secret(peer.token_env, ("agents", index, "token_env"))
