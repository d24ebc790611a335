"""`[card] security` tells clients how to log in, in both versions of the card."""

import pytest
from a2a import types as a2a
from a2a.client import ClientConfig, create_client
from a2a.client.auth import AuthInterceptor, CredentialService
from a2a.compat.v0_3.types import AgentCard as OldCard

from tests.support.a2a import DIALECTS, calling, http_client
from tests.support.models import relay
from tiny_harness import ConfigError, Reply, Settings

LOGIN = "https://login.example"
FLOWS = {
    "authorizationCode": {"tokenUrl": LOGIN, "authorizationUrl": f"{LOGIN}/ask", "scopes": {"orders": ""}}
}
# The setting, its form in 1.0, and its form in 0.3.
SCHEMES = {
    "bearer": (
        {"bearer_format": "JWT", "description": "Ask Olga."},
        {"httpAuthSecurityScheme": {"scheme": "bearer", "bearerFormat": "JWT", "description": "Ask Olga."}},
        {"type": "http", "scheme": "bearer", "bearerFormat": "JWT", "description": "Ask Olga."},
    ),
    "basic": ({}, {"httpAuthSecurityScheme": {"scheme": "basic"}}, {"type": "http", "scheme": "basic"}),
    "api_key": (
        {"header": "X-Shop-Key"},
        {"apiKeySecurityScheme": {"location": "header", "name": "X-Shop-Key"}},
        {"type": "apiKey", "in": "header", "name": "X-Shop-Key"},
    ),
    "oauth2 for machines": (
        {"token_url": LOGIN},
        {"oauth2SecurityScheme": {"flows": {"clientCredentials": {"tokenUrl": LOGIN}}}},
        {"type": "oauth2", "flows": {"clientCredentials": {"tokenUrl": LOGIN, "scopes": {}}}},
    ),
    "oauth2 for people": (
        {"token_url": LOGIN, "authorization_url": f"{LOGIN}/ask", "scopes": ["orders"]},
        {"oauth2SecurityScheme": {"flows": FLOWS}},
        {"type": "oauth2", "flows": FLOWS},
    ),
    "openid_connect": (
        {"discovery_url": LOGIN, "scopes": ["openid"]},
        {"openIdConnectSecurityScheme": {"openIdConnectUrl": LOGIN}},
        {"type": "openIdConnect", "openIdConnectUrl": LOGIN},
    ),
    "mutual_tls": ({}, {"mtlsSecurityScheme": {}}, {"type": "mutualTLS"}),
}


async def greet(request):
    return Reply("Hello.")


async def card_of(agent):
    async with http_client(agent.url) as http:
        return (await http.get("/.well-known/agent-card.json")).json()


@pytest.mark.parametrize("case", SCHEMES)
async def test_the_card_has_both_forms_and_callers_get_in_without_a_login(start, case):
    name, (keys, new, old) = case.split()[0], SCHEMES[case]
    guarded = await start(greet, id="guarded", card={"security": {"type": name, **keys}})
    card, scopes = await card_of(guarded), keys.get("scopes", [])

    assert card["securitySchemes"] == {name: new | old}
    assert card["securityRequirements"] == [{"schemes": {name: {"list": scopes} if scopes else {}}}]
    assert card["security"] == [{name: scopes}]
    assert OldCard.model_validate(card).security_schemes[name].root.type == old["type"]
    for dialect in DIALECTS:
        async with calling(guarded, dialect) as caller:
            assert (await caller.send("Hi.")).text == "Hello."
    parent = await start(relay("guarded"), agents=[{"id": "guarded", "url": guarded.url}])
    assert (await parent.send("Hi.")).text == "Hello."


@pytest.mark.parametrize(
    ("security", "header", "sent"),
    [("bearer", "Authorization", "Bearer for-bearer"), ("api_key", "X-API-Key", "for-api_key")],
)
async def test_the_sdks_client_sends_the_login_that_the_card_asks_for(start, security, header, sent):
    class Wallet(CredentialService):
        async def get_credentials(self, security_scheme_name, context):
            return f"for-{security_scheme_name}"

    agent = await start(greet, card={"security": security})
    request = a2a.SendMessageRequest(
        message={"message_id": "1", "role": "ROLE_USER", "parts": [{"text": "Hi."}]}
    )
    logins = []

    async def note(request):
        logins.append(request.headers.get(header))

    async with http_client(agent.url) as http:
        http.event_hooks["request"].append(note)
        config = ClientConfig(False, httpx_client=http)
        client = await create_client(agent.url, config, interceptors=[AuthInterceptor(Wallet())])
        [response] = [event async for event in client.send_message(request)]
    assert response.task.status.state == a2a.TaskState.TASK_STATE_COMPLETED
    assert logins == [None, sent]


async def test_a_card_declares_no_login_by_default(start):
    assert [key for key in await card_of(await start(greet)) if "ecurity" in key] == []


@pytest.mark.parametrize(
    ("security", "problem"),
    [
        ("jwt", 'type must be "bearer", "basic", "api_key", "oauth2", "openid_connect" or "mutual_tls".'),
        ("oauth2", 'needs a token_url for the type "oauth2".'),
        ("openid_connect", 'needs a discovery_url for the type "openid_connect".'),
        (["bearer", "basic"], "is one scheme, not a list."),
        ({"type": "bearer", "header": "X-Key"}, 'cannot use header with the type "bearer".'),
        ({"type": "oauth2", "token_url": "http://login.example"}, "token_url must be an https URL"),
        ({"type": "oauth2", "tokenUrl": LOGIN}, 'tokenUrl is not a setting. Did you mean "token_url"?'),
    ],
)
def test_a_mistake_is_explained(security, problem):
    with pytest.raises(ConfigError) as raised:
        Settings(card={"security": security})
    [found] = raised.value.problems
    assert found.startswith(f"Settings: [card.security] {problem}")


def test_a_base_can_hold_the_login_and_a_file_can_choose_another(tmp_path):
    base = 'model.factory = "a:b"\ncard.security = { type = "oauth2", token_url = "${LOGIN}/token" }'
    (tmp_path / "base.toml").write_text(base)

    def security_with(line):
        (tmp_path / "a.toml").write_text(f'extends = "base.toml"\n{line}')
        return Settings.load(tmp_path / "a.toml", {"LOGIN": LOGIN}).card.security.model_dump(
            exclude_unset=True
        )

    inherited = {"type": "oauth2", "token_url": f"{LOGIN}/token"}
    assert security_with('card.security.scopes = ["a"]') == inherited | {"scopes": ("a",)}
    assert security_with('card.security.type = "basic"') == {"type": "basic"}
    assert security_with('card.security = "basic"') == {"type": "basic"}
