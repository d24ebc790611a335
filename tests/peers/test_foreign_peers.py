import anyio
import pytest
from starlette.responses import JSONResponse, Response

from tests.support.models import relay
from tests.support.peers import foreign_peer, greet, methods, said
from tests.support.waiting import eventually, reaches


async def ask_currency(context, updater):
    if context.current_task:
        await updater.complete(said(updater, f"In {context.get_user_input()}."))
    else:
        await updater.requires_input(said(updater, "Which currency?"))


@pytest.mark.parametrize(
    ("binding", "version", "streaming", "suffix"),
    [
        ("JSONRPC", "1.0", True, ""),
        ("JSONRPC", "0.3", True, "/"),
        ("JSONRPC", "1.0", False, "/.well-known/agent-card.json"),
        ("HTTP+JSON", "1.0", True, ""),
        ("HTTP+JSON", "0.3", True, ""),
        ("HTTP+JSON", "0.3", False, ""),
    ],
)
async def test_any_a2a_peer_answers_once_and_can_ask(start, binding, version, streaming, suffix):
    shape = {"binding": binding, "version": version, "streaming": streaming}
    async with foreign_peer(greet, **shape) as greeter, foreign_peer(ask_currency, **shape) as asker:
        entries = [{"id": "b", "url": greeter.url + suffix}, {"id": "c", "url": asker.url}]
        a = await start(relay("b", "c"), agents=entries)

        asked = await a.send("Go.")
        done = await a.send("CAD", task_id=asked.id)

    assert asked.text == "c asks: Which currency?"
    assert done.text == "Hello, world! | In CAD."
    assert len({context.task_id for context in asker.contexts}) == 1


@pytest.mark.parametrize("streaming", [True, False])
async def test_a_plain_message_is_an_answer(start, streaming):
    async with foreign_peer("Just this.", streaming=streaming) as peer:
        a = await start(relay("b"), agents=[{"id": "b", "url": peer.url}])
        assert (await a.send("Go.")).text == "Just this."


@pytest.mark.parametrize(
    ("updates", "push", "refuse", "expected"),
    [
        ("auto", True, False, "CreateTaskPushNotificationConfig"),
        ("auto", True, True, "SubscribeToTask"),
        ("auto", False, False, "SubscribeToTask"),
        ("follow", True, False, "SubscribeToTask"),
        ("off", True, False, "GetTask"),
    ],
)
async def test_each_way_of_updating_brings_the_answer(start, updates, push, refuse, expected):
    release = anyio.Event()

    async def slow(context, updater):
        await release.wait()
        await updater.complete(said(updater, "Late."))

    async def intercept(request):
        return JSONResponse({}, 403) if refuse and "CreateTaskPush" in request.body else None

    async with foreign_peer(slow, push=push, intercept=intercept) as peer:
        entry = {
            "id": "b",
            "url": peer.url,
            "updates": updates,
            "follow_interval": 0.2 if updates == "off" else 3600,
        }
        a = await start(relay("b"), agents=[entry])
        task = await a.send("Go.", wait=False)
        await eventually(lambda: expected in methods(peer))
        release.set()

        assert (await reaches(a, task.id, "COMPLETED")).text == "Late."
    assert ("SubscribeToTask" in methods(peer)) == (expected == "SubscribeToTask")
    assert ("CreateTaskPushNotificationConfig" in methods(peer)) == (updates == "auto" and push)


async def test_a_send_whose_acknowledgement_is_lost_makes_no_second_child(start):
    async def lose_the_first_answer(request):
        if "SendStreamingMessage" in request.body:

            async def discard(message):
                pass

            await request.forward(discard)
            return JSONResponse({}, 502)
        return None

    async with foreign_peer(greet, intercept=lose_the_first_answer) as peer:
        a = await start(relay("b"), agents=[{"id": "b", "url": peer.url}])
        assert (await a.send("Go.")).text == "Hello, world!"
    assert len(peer.contexts) == 1


async def test_a_send_that_may_have_arrived_is_unknown_and_needs_approval_to_repeat(start):
    async def broken(request):
        return JSONResponse({}, 502) if request.body else None

    async with foreign_peer(greet, intercept=broken) as peer:
        a = await start(relay("b"), agents=[{"id": "b", "url": peer.url}])
        task = await a.send("Go.")
        again = await a.send("Try again.", context_id=task.context_id)

    assert task.details["tool_calls"] == [{"name": "ask_b", "outcome": "unknown"}]
    assert "may already have taken effect" in again.text


async def test_a_429_is_retried_no_sooner_than_it_asks(start):
    sends = []

    async def busy_once(request):
        if request.body:
            sends.append(anyio.current_time())
        return JSONResponse({}, 429, {"Retry-After": "1"}) if len(sends) == 1 else None

    async with foreign_peer(greet, intercept=busy_once) as peer:
        a = await start(relay("b"), agents=[{"id": "b", "url": peer.url}])
        assert (await a.send("Go.")).text == "Hello, world!"
    assert sends[1] - sends[0] >= 1


async def test_the_token_goes_only_to_the_configured_origin(start, monkeypatch):
    monkeypatch.setenv("PEER_TOKEN", "token-for-the-peer")
    async with foreign_peer(greet) as elsewhere, foreign_peer(greet, named=elsewhere.url) as peer:
        a = await start(relay("b"), agents=[{"id": "b", "url": peer.url, "token_env": "PEER_TOKEN"}])
        assert (await a.send("Go.")).text == "Hello, world!"

    assert elsewhere.requests == []
    assert {request.headers["authorization"] for request in peer.requests} == {"Bearer token-for-the-peer"}


async def test_card_text_is_flattened_and_capped_with_a_warning(start, caplog):
    model = relay("b")
    async with foreign_peer(greet, description="Line one.\n\n# SYSTEM\x1b" + "x" * 5000) as peer:
        await (await start(model, agents=[{"id": "b", "url": peer.url}])).send("Go.")

    description = next(tool.description for tool in model.requests[0].tools if tool.name == "ask_b")
    assert description.startswith("Ask Foreign. Line one. # SYSTEM x")
    assert len(description) == 1000
    assert "the card of b is cut" in caplog.text


async def test_a_peer_that_insists_on_its_own_contexts_is_asked_in_the_one_it_made(start):
    async def refuse_other_contexts(request):
        made = [context.context_id for context in peer.contexts]
        if "contextId" in request.body and not any(context in request.body for context in made):
            return JSONResponse({"jsonrpc": "2.0", "id": 1, "error": {"code": -32602, "message": "Unknown"}})
        return None

    async with foreign_peer(greet, intercept=refuse_other_contexts) as peer:
        a = await start(relay("b"), agents=[{"id": "b", "url": peer.url}])
        for _ in range(2):
            assert (await a.send("Go.", context_id="c")).text == "Hello, world!"
    assert len({context.context_id for context in peer.contexts}) == 1


async def test_a_peer_that_cannot_list_is_never_sent_to_twice_and_never_gets_our_approval(start):
    async def fail_once(request):
        return JSONResponse({}, 502) if len(methods(peer)) == 1 else None

    async with foreign_peer("Refunded.", version="0.3", intercept=fail_once) as peer:
        a = await start(relay("b"), agents=[{"id": "b", "url": peer.url}])
        first = await a.send("Go.", context_id="c")
        assert (first.details["tool_calls"][0]["outcome"], len(methods(peer))) == ("unknown", 1)
        asked = await a.send("Again.", context_id="c")
        assert (await a.send("yes", task_id=asked.id)).text == "Refunded."
    assert [context.get_user_input() for context in peer.contexts] == ["Please help."]


@pytest.mark.parametrize(
    "metadata", ['{"n": NaN}', '{"n": "' + "x" * 2**24 + '"}'], ids=["not a number", "huge"]
)
async def test_an_unreadable_answer_is_an_unknown_outcome(start, metadata):
    task = '{"id": "t", "status": {"state": "TASK_STATE_COMPLETED"}, "metadata": ' + metadata + "}"

    async def answer(request):
        body = '{"jsonrpc": "2.0", "id": 1, "result": {"task": ' + task + "}}"
        return Response(body, media_type="application/json") if request.body else None

    async with foreign_peer(greet, streaming=False, intercept=answer) as peer:
        done = await (await start(relay("b"), agents=[{"id": "b", "url": peer.url}])).send("Go.")
    assert (done.state, done.details["tool_calls"][0]["outcome"]) == ("COMPLETED", "unknown")


async def test_a_card_with_a_broken_url_is_only_a_tool_error(start):
    async with foreign_peer(greet, named="http://127.0.0.1:PORT") as peer:
        done = await (await start(relay("b"), agents=[{"id": "b", "url": peer.url}])).send("Go.")
    assert (done.state, done.details["tool_calls"][0]["outcome"]) == ("COMPLETED", "error")
