"""A turn that the server will not take, in words that we do not know, does not ruin its conversation."""

import json

import pytest

from tests.support.providers import Events, Fail, Say, chunk, fake_provider

CHAT = "chat_completions"
TWO_ATTEMPTS = {"default": {"maximum_attempts": 2, "initial_interval": 0.01}}


def is_summarising(request):
    return "Summarise" in str(request.body["messages"][0])


@pytest.mark.parametrize(
    "objection",
    [
        Fail(400, "Violated guardrail policy"),
        Fail(403, "Request blocked"),
        Events([chunk({}, "IMAGE_SAFETY"), "[DONE]"]),
        Events([chunk({}, "stop"), "[DONE]"]),
    ],
    ids=["400", "403", "unknown ending", "empty"],
)
async def test_a_message_that_the_server_keeps_objecting_to_leaves_the_prompt(start, objection):
    def turn(request):
        return objection if "POISON" in json.dumps(request.body) else "Fine."

    with fake_provider(turn) as server:
        agent = await start(None, retries=TWO_ATTEMPTS, **server.section(CHAT))
        states = [
            (await agent.send(text, context_id="c")).state for text in ("Hi", "POISON", "POISON", "Hello?")
        ]
        asked = len(server.requests)
        assert (await agent.send("Still there?", context_id="c")).text == "Fine."

    assert states == ["COMPLETED", "FAILED", "FAILED", "COMPLETED"]
    assert len(server.requests) == asked + 1


async def test_a_message_that_met_an_outage_stays_in_the_prompt(start):
    with fake_provider(lambda _: Fail(503, "Down.") if is_down else "Fine.") as server:
        agent = await start(None, retries=TWO_ATTEMPTS, **server.section(CHAT))
        for text, is_down in (("Order 48213?", True), ("Hello?", True), ("Try again.", False)):
            assert (await agent.send(text, context_id="c")).state == ("FAILED" if is_down else "COMPLETED")
    assert "Order 48213?" in json.dumps(server.requests[-1].body)


@pytest.mark.parametrize(
    "overflow",
    [Fail(400, "Prompt 超长"), Fail(500, "Prompt 超长"), Events([{"error": {"message": "Prompt 超长"}}])],
    ids=["400", "500", "in the stream"],
)
async def test_an_unknown_overflow_is_compacted_in_pages_that_fit(start, overflow):
    def report() -> str:
        return "row of data 12345. " * 3000

    def turn(request):
        if len(json.dumps(request.body["messages"])) > 16_000:
            return overflow
        return Say(calls=[("report", {})]) if len(server.requests) == 1 else "Fine."

    with fake_provider(turn) as server:
        agent = await start(None, [report], retries=TWO_ATTEMPTS, **server.section(CHAT))
        assert (await agent.send("Read the report.")).text == "Fine."
    assert any(map(is_summarising, server.requests))
