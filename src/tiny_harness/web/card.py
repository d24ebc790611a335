"""The agent card."""

from a2a import types as a2a

from tiny_harness import wire
from tiny_harness.config import Settings
from tiny_harness.config.card import SecuritySettings

MEDIA_TYPES = ["text/plain", "application/json"]
VERSIONS = ("1.0", "0.3")


def build_card(settings: Settings, url: str) -> a2a.AgentCard:
    skills = [
        a2a.AgentSkill(
            id=s.id, name=s.name, description=s.description, tags=s.tags or [s.id], examples=s.examples
        )
        for s in settings.card.skills
    ]
    general = a2a.AgentSkill(
        id=settings.agent.id, name=settings.name, description=settings.description, tags=["chat"]
    )
    extension = a2a.AgentExtension(
        uri=wire.TASK_EXTENSION,
        description="A task's goal, participants, sub-tasks, plan, tool calls and usage.",
    )
    card = a2a.AgentCard(
        name=settings.name,
        description=settings.description,
        version=settings.card.version,
        supported_interfaces=[
            a2a.AgentInterface(url=address, protocol_binding=binding, protocol_version=version)
            for version in VERSIONS
            # A host's Mount redirects the bare prefix, while HTTP+JSON clients append their own slash.
            for binding, address in (("JSONRPC", f"{url}/"), ("HTTP+JSON", url))
        ],
        capabilities=a2a.AgentCapabilities(streaming=True, push_notifications=True, extensions=[extension]),
        default_input_modes=[*dict.fromkeys([*MEDIA_TYPES, *settings.agent.accepts])],
        default_output_modes=["application/json"] if settings.agent.output else MEDIA_TYPES,
        skills=skills or [general],
    )
    if security := settings.card.security:  # The SDK's route adds the 0.3 form of both.
        card.security_schemes[security.type].CopyFrom(_scheme(security))
        card.security_requirements.add(schemes={security.type: a2a.StringList(list=security.scopes)})
    return card


def _scheme(security: SecuritySettings) -> a2a.SecurityScheme:
    note = security.description
    match security.type:
        case "bearer" | "basic":
            http = a2a.HTTPAuthSecurityScheme(
                description=note, scheme=security.type, bearer_format=security.bearer_format
            )
            return a2a.SecurityScheme(http_auth_security_scheme=http)
        case "api_key":
            key = a2a.APIKeySecurityScheme(description=note, location="header", name=security.header)
            return a2a.SecurityScheme(api_key_security_scheme=key)
        case "oauth2":
            oauth = a2a.OAuth2SecurityScheme(description=note, flows=_flow(security))
            return a2a.SecurityScheme(oauth2_security_scheme=oauth)
        case "openid_connect":
            oidc = a2a.OpenIdConnectSecurityScheme(
                description=note, open_id_connect_url=security.discovery_url
            )
            return a2a.SecurityScheme(open_id_connect_security_scheme=oidc)
        case "mutual_tls":
            return a2a.SecurityScheme(mtls_security_scheme=a2a.MutualTlsSecurityScheme(description=note))


def _flow(security: SecuritySettings) -> a2a.OAuthFlows:
    """A2A 1.0 allows one flow in a scheme."""
    scopes = dict.fromkeys(security.scopes, "")
    if security.authorization_url:
        code = a2a.AuthorizationCodeOAuthFlow(
            authorization_url=security.authorization_url, token_url=security.token_url, scopes=scopes
        )
        return a2a.OAuthFlows(authorization_code=code)
    credentials = a2a.ClientCredentialsOAuthFlow(token_url=security.token_url, scopes=scopes)
    return a2a.OAuthFlows(client_credentials=credentials)
