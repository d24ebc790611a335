"""The tables that say what the agent card shows."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, model_validator

from tiny_harness.config.addresses import protects_secrets
from tiny_harness.config.marks import Mark
from tiny_harness.config.section import Section
from tiny_harness.config.values import HeaderName, Text, Url

LoginType = Literal["bearer", "basic", "api_key", "oauth2", "openid_connect", "mutual_tls"]

_KEYS_OF: dict[LoginType, tuple[str, ...]] = {
    "bearer": ("bearer_format",),
    "api_key": ("header",),
    "oauth2": ("token_url", "authorization_url", "scopes"),
    "openid_connect": ("discovery_url", "scopes"),
}


def _encrypted(url: str) -> str:
    if not protects_secrets(url):
        raise ValueError("must be an https URL, because callers log in there.")
    return url


def _as_table(value: object) -> object:
    if isinstance(value, list | tuple):
        raise ValueError('is one scheme, not a list. Write security = "bearer", or a table [card.security].')
    return {"type": value} if isinstance(value, str) else value


_LoginUrl = Annotated[Url, AfterValidator(_encrypted), Mark.PUBLIC_URL]


class SecuritySettings(Section):
    type: LoginType
    """`bearer`, `basic`, `api_key`, `oauth2`, `openid_connect`, or `mutual_tls` for a client certificate."""
    description: Text | None = None
    """A note for people, such as where to get a token."""
    bearer_format: Text | None = None
    """For `bearer`: the kind of token, such as `JWT`."""
    header: HeaderName = "X-API-Key"
    """For `api_key`: the header that carries the key."""
    token_url: _LoginUrl | None = None
    """For `oauth2`, which needs it: where a client gets a token."""
    authorization_url: _LoginUrl | None = None
    """For `oauth2`: where a person logs in. Without it, the flow is that of client credentials."""
    discovery_url: _LoginUrl | None = None
    """For `openid_connect`, which needs it: the URL of the provider's `openid-configuration`."""
    scopes: tuple[Text, ...] = ()
    """For `oauth2` and `openid_connect`: the scopes that a caller needs."""

    @model_validator(mode="after")
    def _keys_of_its_type(self) -> Self:
        if unused := sorted(self.model_fields_set - {"type", "description", *_KEYS_OF.get(self.type, ())}):
            raise ValueError(f'cannot use {", ".join(unused)} with the type "{self.type}".')
        needed = {"oauth2": "token_url", "openid_connect": "discovery_url"}.get(self.type)
        if needed and not getattr(self, needed):
            raise ValueError(f'needs a {needed} for the type "{self.type}".')
        return self


_Security = Annotated[
    SecuritySettings, BeforeValidator(_as_table, json_schema_input_type=LoginType | SecuritySettings)
]


class SkillSettings(Section):
    id: Text
    """Identifies the skill on this card."""
    name: Text
    """The name that people see."""
    description: Text
    """What a caller can ask for."""
    tags: tuple[Text, ...] = ()
    """Keywords to find the skill by."""
    examples: tuple[Text, ...] = ()
    """Sample requests."""


class CardSettings(Section):
    name: Text | None = None
    """The name on the card, if it differs from the one in `[agent]`."""
    description: Text | None = None
    """The description on the card, if it differs from the one in `[agent]`."""
    version: Text = "0.1.0"
    """The version of your agent."""
    skills: tuple[SkillSettings, ...] = ()
    """What the card says that the agent can do."""
    security: _Security | None = None
    """The login that your gateway or resolver demands. It only tells callers, and checks nothing."""
