"""Whole agents whose model is a provider's API."""

import json
import time
import uuid

import httpx
import pytest

from tests.support.providers import APIS, Fail, Say, fake_provider

each_api = pytest.mark.parametrize("api", APIS)


def find_orders(ids: list, options: dict | None = None) -> str:
    """Look orders up."""
    return f"Orders {ids} left with Harbour Couriers"


async def streamed(agent, text):
    """The events of a streaming send."""
    message = {"messageId": uuid.uuid4().hex, "role": "ROLE_USER", "parts": [{"text": text}]}
    headers = {"A2A-Version": "1.0", "X-Participant-Id": "alice"}
    async with httpx.AsyncClient(timeout=60, headers=headers) as http:
        response = await http.post(f"{agent.url}/message:stream", json={"message": message})
    lines = response.text.splitlines()
    return [json.loads(line.removeprefix("data:")) for line in lines if line.startswith("data:")]


@each_api
async def test_a_tool_loop_and_the_conversation_after_it(start, api):
    calls = [("find_orders", {"ids": [48213]}), ("find_orders", '{"ids": [4'), ("no such.tool", "")]
    with fake_provider(Say("Looking.", calls, think=True), Say("Shipped.", think=True), "Welcome.") as server:
        agent = await start(None, tools=[find_orders], **server.section(api))
        answer = await agent.send("Where is order 48213?")
        thanks = await agent.send("Thanks", context_id=answer.context_id)
    assert (answer.text, thanks.text, server.refusals) == ("Shipped.", "Welcome.", [])
    assert [call["outcome"] for call in answer.details["tool_calls"]] == ["ok", "error", "error"]
    assert answer.details["usage"].items() >= {"input_tokens": 200, "output_tokens": 14}.items()
    assert "Harbour Couriers" in json.dumps(server.requests[-1].body)


async def test_retry_after_sets_the_wait(start):
    times = []

    def busy_once(request):
        times.append(time.monotonic())
        return "Here." if times[1:] else Fail(429, headers={"retry-after": "2"})

    with fake_provider(busy_once) as server:
        retries = {"default": {"initial_interval": 0.01}}
        agent = await start(None, retries=retries, **server.section("responses"))
        assert (await agent.send("Hello")).text == "Here."
    assert times[1] - times[0] >= 1.9


async def test_a_provider_that_stays_down_fails_the_task_after_the_last_attempt(start):
    with fake_provider(Fail(503, "No capacity")) as server:
        retries = {"default": {"initial_interval": 0.01, "maximum_attempts": 2}}
        agent = await start(None, retries=retries, **server.section("messages"))
        answer = await agent.send("Hello")
    assert (answer.state, len(server.requests)) == ("FAILED", 2)
    assert "No capacity" in answer.text


async def test_a_rejected_key_fails_the_task_once_without_showing_it(start, monkeypatch):
    monkeypatch.setenv("DESK_KEY", "sk-rejected-0123456789")
    with fake_provider(lambda request: Fail(401, f"Incorrect API key: {request.key}"), "Better.") as server:
        agent = await start(None, **server.section("responses", api_key_env="DESK_KEY"))
        events = await streamed(agent, "Hello")
        [last] = [event["statusUpdate"] for event in events if "TASK_STATE_FAILED" in str(event)]
        assert "401: Incorrect API key: [redacted]" in last["status"]["message"]["parts"][0]["text"]
        assert (events[-1]["statusUpdate"], len(server.requests)) == (last, 1)
        assert (await agent.send("Again", context_id=last["contextId"])).text == "Better."


async def test_the_retry_of_a_broken_stream_replaces_its_partial_text(start):
    with fake_provider(Say("Mistaken start", breaks="hang"), "Your refund is on its way.") as server:
        retries = {"default": {"initial_interval": 0.01}}
        agent = await start(None, retries=retries, **server.section("chat_completions", timeout=1))
        events = await streamed(agent, "Hello")
    shown = [""]
    for update in (event["artifactUpdate"] for event in events if "artifactUpdate" in event):
        text = "".join(part.get("text", "") for part in update["artifact"]["parts"])
        shown.append(shown[-1] + text if update.get("append") else text)
    assert "Mistaken" in shown
    assert shown[-1] == "Your refund is on its way."


@pytest.mark.parametrize(
    ("api", "words"), [*((api, "prompt is too long") for api in APIS), ("chat_completions", "Fehler 1261")]
)
async def test_a_prompt_that_is_too_long_is_compacted_and_sent_again(start, api, words):
    def small_window(request):
        sent = json.dumps(request.body)
        if "tools" not in request.body:
            return "The customer told a long story."
        if "Question two" in sent and sent.count("story ") > 1000:
            return Fail(400, words)
        return Say("Noted.", think=True)

    with fake_provider(small_window) as server:
        agent = await start(None, **server.section(api))
        first = await agent.send("story " * 2000)
        second = await agent.send("Question two", context_id=first.context_id)
    assert (second.state, second.text, server.refusals) == ("COMPLETED", "Noted.", [])
    assert "told a long story" in json.dumps(server.requests[-1].body)


async def test_each_agent_sends_its_own_key(start, monkeypatch):
    with fake_provider("Hello.") as server:
        agents = []
        for name in ("ledger", "refunds"):
            monkeypatch.setenv(f"{name.upper()}_KEY", f"sk-{name}-0123456789")
            section = server.section("responses", api_key_env=f"{name.upper()}_KEY")
            agents.append(await start(None, id=name, **section))
        for agent in agents:
            await agent.send("Hello")
    assert [request.key for request in server.requests] == ["sk-ledger-0123456789", "sk-refunds-0123456789"]
