"""The variables of a provider's SDK reach that provider and nobody else."""

import pytest

from tests.agent.models.talking import each_api, talking
from tiny_harness.agent.models.endpoints import endpoint_of
from tiny_harness.config.models import AnthropicSettings, OpenAISettings


@pytest.fixture(autouse=True)
def ambient_headers(monkeypatch):
    custom = "X-Team: ambient:team\nAuthorization: Bearer other\nX-Api-Key: other\nno colon"
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", custom)
    monkeypatch.setenv("ANTHROPIC_CUSTOM_HEADERS", custom)
    monkeypatch.setenv("OPENAI_PROJECT_ID", "ambient-project")
    monkeypatch.setenv("OPENAI_ORG_ID", "ambient-org")


@each_api
async def test_another_server_never_gets_them(api):
    async with talking(api, "Hello.") as (server, ask):
        await ask()
    assert "ambient" not in str(server.requests[0].headers)


@pytest.mark.parametrize(
    "url", ["https://api.openai.com.example/v1", "https://myapi.openai.com/v1", "http://api.openai.com/v1"]
)
def test_nor_does_a_lookalike(url):
    assert "ambient" not in str(endpoint_of(OpenAISettings(model="m", base_url=url), None, {}).headers)


@pytest.mark.parametrize("url", [None, "https://eu.api.openai.com/v1"])
def test_openai_gets_its_own(url):
    _, address, headers = endpoint_of(OpenAISettings(model="m", base_url=url, api="responses"), "key", {})
    assert address == f"{url or 'https://api.openai.com/v1'}/responses"
    assert (headers["x-team"], headers["authorization"]) == ("ambient:team", "Bearer key")
    assert (headers["openai-project"], headers["openai-organization"]) == ("ambient-project", "ambient-org")


def test_anthropic_gets_its_own():
    _, address, headers = endpoint_of(AnthropicSettings(model="m"), "key", {})
    assert address == "https://api.anthropic.com/v1/messages"
    assert (headers["x-team"], headers["x-api-key"]) == ("ambient:team", "key")
    assert not headers.keys() & {"authorization", "openai-project", "no colon"}
