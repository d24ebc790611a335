"""Sampling, extra fields, headers and queries, and the mistakes that a file can make in a model's table."""

import pytest

from tests.agent.models.talking import each_api, talking
from tests.support.providers import Events, chunk
from tiny_harness import ConfigError, Settings, Usage
from tiny_harness.agent.models import open_model

FIRST = '[openai]\nmodel = "m"\n'


@each_api
async def test_options_reach_the_server(api, monkeypatch):
    monkeypatch.setenv("GATEWAY_KEY", "gateway-0123456789")
    monkeypatch.setenv("OPENAI_API_KEY", "sk-ambient-0123456789")
    options = {
        "temperature": 0,
        "top_p": 0.5,
        "extra_body": {"seed": 7, "store": False},
        "headers": {"X-Title": "Desk"},
        "headers_env": {"api-key": "GATEWAY_KEY"},
        "query": {"api-version": "a b&c"},
    }
    async with talking(api, "Hello.", **options) as (server, ask):
        await ask()
    [sent] = server.requests
    assert [sent.body[key] for key in ("temperature", "top_p", "seed")] == [0, 0.5, 7]
    assert (sent.headers["x-title"], sent.headers["api-key"], sent.key) == ("Desk", "gateway-0123456789", "")
    assert sent.query == "api-version=a+b%26c"


async def test_extra_body_merges_into_a_table_that_the_agent_writes():
    options = {"reasoning_effort": "low", "extra_body": {"reasoning": {"summary": "auto"}}}
    async with talking("responses", "Hello.", **options) as (server, ask):
        await ask()
    assert server.requests[0].body["reasoning"] == {"effort": "low", "summary": "auto"}


async def test_cached_tokens_and_reasoning_that_only_the_total_has_are_counted():
    counts = {"prompt_tokens": 100, "completion_tokens": 7, "total_tokens": 150}
    counts["prompt_tokens_details"] = {"cached_tokens": 60}
    events = [chunk({"content": "Hi"}, "stop"), {"choices": [], "usage": counts}, "[DONE]"]
    async with talking("chat_completions", Events(events)) as (_, ask):
        assert (await ask()).usage == Usage(100, 50, 60)


async def test_a_secret_header_of_two_lines_is_refused_without_showing_it(monkeypatch):
    monkeypatch.setenv("GATEWAY_KEY", "first\nsecond")
    with pytest.raises(ConfigError, match="GATEWAY_KEY is sent as a header") as caught:
        async with open_model(Settings(openai={"model": "m", "headers_env": {"api-key": "GATEWAY_KEY"}})):
            pass
    assert "second" not in str(caught.value)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (FIRST + "temperature = 3", "[openai] temperature must be at most 2"),
        (FIRST + "extra_body = { stream = false }", "[openai] extra_body cannot set stream"),
        (FIRST + "extra_body = { day = 2026-01-01 }", "Put a date or a time in quotes."),
        (FIRST + 'headers = { api-key = "abc" }', "[openai] headers api-key looks like a secret"),
        (FIRST + 'headers = { Ocp-Apim-Subscription-Key = "abc" }', "Key looks like a secret"),
        (FIRST + 'headers = { Helicone-Auth = "abc" }', "Auth looks like a secret"),
        (FIRST + 'query = { key = "abc" }', "[openai] query key looks like a secret"),
        (FIRST + 'headers_env = { api-key = "UNSET" }', "[openai] headers_env needs UNSET"),
        (FIRST + 'base_url = "http://gpu.example"\nheaders_env = { a = "KEY" }', "over plain HTTP"),
        (FIRST + "price = { input = 1 }", "[openai.price] output is required."),
        (FIRST + "prices.big = { input = 1, output = 2 }", "has prices for big, which models does not list"),
        (FIRST + "[budget]\nmax_cost = 0", "[budget] max_cost must be more than 0"),
        (FIRST + "[[fallback]]", "[[fallback]] #1 needs one of openai, anthropic and model"),
        (FIRST + '[fallback]\nopenai = { model = "b" }', "Write its header with double brackets."),
        (
            FIRST + '[[fallback]]\nopenai = { modle = "b" }',
            '#1 openai modle is not a setting. Did you mean "model"?',
        ),
        (FIRST + '[[fallback]]\nanthropic = { model = "b" }', "#1 anthropic needs ANTHROPIC_API_KEY"),
        (FIRST + '[[fallback]]\nopenai = { model = "b", models = ["c"] }', "/model chooses only the first"),
        (FIRST + '[[fallback]]\nopenai = { model = "b", headers.api-key = "x" }', "looks like a secret"),
        ('[model]\nname = "claude"', "needs the provider in each model's name"),
        ('[model]\nname = "a:b"\nfactory = "a:b"', "has both factory and name"),
        ('[model]\nfactory = "a:b"\ntemperature = 1', "cannot use temperature without a name"),
        ("[model]\ntimeout = 5", "has no model."),
    ],
)
def test_a_mistake_is_named(tmp_path, text, words):
    (path := tmp_path / "a.toml").write_text(text)
    with pytest.raises(ConfigError) as caught:
        Settings.load(path, {"OPENAI_API_KEY": "key", "KEY": "key"})
    assert words in str(caught.value)
