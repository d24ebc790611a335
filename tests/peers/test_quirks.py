"""What other frameworks' servers and clients really do. tests/interop has the same with the real ones."""

import pytest
from starlette.responses import JSONResponse, RedirectResponse

from tests.support.a2a import calling, rest_of
from tests.support.models import relay
from tests.support.peers import (
    asking_peer,
    canned_peer,
    foreign_peer,
    greet,
    methods,
    outcomes,
    replies,
    rpc_error,
    task_json,
)
from tiny_harness import Reply, wire
from tiny_harness.testing import ScriptedModel

CONFIRM = "adk_request_confirmation"


async def desk_of(start, peer, **sections):
    return await start(relay("b"), agents=[{"id": "b", "url": peer.url}], **sections)


@pytest.mark.parametrize("streaming", [True, False])
async def test_a_timestamp_in_any_form_is_no_obstacle_and_one_in_data_is_untouched(start, streaming):
    stamps = ["2026-03-01T09:30:00.123456", "2026-03-01 09:30:00+02:00", 1772357400, "yesterday"]
    unsent = iter(stamps)

    def answer(method, params):
        task = task_json("COMPLETED", {"data": {"status": {"timestamp": stamps[0]}}})
        task["status"]["timestamp"] = next(unsent)
        return {"task": task}

    async with canned_peer(answer, streaming=streaming) as peer:
        a = await desk_of(start, peer)
        texts = {(await a.send("Go.")).text for _ in stamps}
    assert texts == {'{"status": {"timestamp": "2026-03-01T09:30:00.123456"}}'}


@pytest.mark.parametrize("streaming", [True, False])
async def test_a_large_number_in_an_answer_keeps_all_its_digits(start, streaming):
    def answer(method, params):
        return {"task": task_json("COMPLETED", {"data": {"account": 2**53 + 1}})}

    async with canned_peer(answer, streaming=streaming) as peer:
        assert (await (await desk_of(start, peer)).send("Go.")).text == '{"account": "9007199254740993"}'


async def test_an_old_peer_that_needs_output_modes_and_gives_no_time_zone_answers(start):
    def answer(method, params):
        if "text/plain" not in params["configuration"].get("acceptedOutputModes", []):
            return JSONResponse({}, 500)
        status = {"state": "completed", "timestamp": "2026-03-01T09:30:00.123456"}
        artifact = {"artifactId": "a", "parts": [{"kind": "text", "text": "Half a pair: \ud83d"}]}
        return {"kind": "task", "id": "t", "contextId": "c", "status": status, "artifacts": [artifact]}

    async with canned_peer(answer, version="0.3") as peer:
        assert (await (await desk_of(start, peer)).send("Go.")).text == "Half a pair: ?"


async def test_the_error_that_is_reported_is_the_first_and_not_that_of_looking_for_the_child(start, caplog):
    def answer(method, params):
        if method == "ListTasks":
            return rpc_error(-32004, "This operation is not supported")
        return {"task": task_json("COMPLETED", artifacts="none")}

    async with canned_peer(answer) as peer:
        task = await (await desk_of(start, peer)).send("Go.")
    assert outcomes(task) == ["unknown"]
    assert "artifacts" in task.text.partition("After that")[0]
    assert "artifacts" in next(text for text in caplog.messages if "could not be asked" in text)


EARLIER = {
    "messageId": "0b7e7a52-0c5e-4d4c-9d55-3f1f0e1b2c3d.0",
    "role": "ROLE_USER",
    "parts": [{"text": "?"}],
}


@pytest.mark.parametrize(
    ("history", "outcome", "sends"),
    [([], "unknown", 1), ([{**EARLIER, "messageId": "its own"}], "unknown", 1), ([EARLIER], "ok", 2)],
    ids=["no history", "other ids", "an earlier request"],
)
async def test_after_a_lost_answer_a_request_is_sent_again_only_if_every_task_is_explained(
    start, history, outcome, sends
):
    def answer(method, params):
        if method == "ListTasks" and not params.get("pageToken"):
            return {"tasks": [task_json("COMPLETED", history=[EARLIER])], "nextPageToken": "2"}
        if method == "ListTasks":
            return {"tasks": [task_json("WORKING", history=history)]}
        is_first = len(methods(peer)) == 1
        return JSONResponse({}, 502) if is_first else {"task": task_json("COMPLETED", {"text": "Done."})}

    async with canned_peer(answer) as peer:
        task = await (await desk_of(start, peer)).send("Go.")
    assert (outcomes(task), methods(peer).count("SendMessage")) == ([outcome], sends)


THOUGHT = {"text": "Let me think.", "metadata": {"adk_thought": True}}
RESULT = {"data": {"response": "42"}, "metadata": {"adk_type": "function_response"}}


@pytest.mark.parametrize(
    ("artifacts", "expected"),
    [
        ([[THOUGHT, {"text": "Yes.", "metadata": {"adk_thought": False}}]], "Yes."),
        ([[{"text": "Hmm.", "metadata": {"type": "thinking"}}], [RESULT], [{"text": "Yes."}]], "Yes."),
        ([[THOUGHT], [RESULT]], '{"response": "42"}'),
    ],
)
async def test_a_peers_thoughts_and_tool_calls_are_not_its_answer(start, artifacts, expected):
    numbered = [{"artifactId": str(n), "parts": parts} for n, parts in enumerate(artifacts)]
    async with canned_peer(lambda *_: {"task": task_json("COMPLETED", THOUGHT, artifacts=numbered)}) as peer:
        assert (await (await desk_of(start, peer)).send("Go.")).text == expected


def confirmation(call_id, amount, **terms):
    asked = {
        "originalFunctionCall": {"name": "refund", "args": {"amount": amount}},
        "toolConfirmation": terms,
    }
    return {
        "data": {"id": call_id, "name": CONFIRM, "args": asked},
        "metadata": {"adk_type": "function_call"},
    }


async def test_adks_confirmations_are_approvals_put_one_by_one_and_answered_together(start):
    proposal = {"hint": "Over the limit.", "payload": {"days": 3}}
    async with asking_peer(confirmation("x", 7, **proposal), confirmation("y", 8)) as peer:
        a = await desk_of(start, peer)
        first = await a.send("Go.")
        assert (await a.send("Perhaps.", task_id=first.id)).request == first.request
        second = await a.send("yes", task_id=first.id)
        assert replies(peer) == []
        done = await a.send({"request_id": second.request["request_id"], "approved": False}, task_id=first.id)

    assert first.text == (
        'b asks: Over the limit. It proposes {"days": 3}. '
        'Approve the call refund {"amount": 7}? Reply yes or no.'
    )
    assert [(task.request["type"], task.request["arguments"]) for task in (first, second)] == [
        ("approval", {"amount": 7}),
        ("approval", {"amount": 8}),
    ]
    (parts,) = replies(peer)
    assert [part["data"] for part in parts] == [
        {"id": "x", "name": CONFIRM, "response": {"confirmed": True, "payload": {"days": 3}}},
        {"id": "y", "name": CONFIRM, "response": {"confirmed": False, "payload": None}},
    ]
    assert (parts[0]["metadata"], done.text) == ({"adk_type": "function_response"}, "Thanks.")


@pytest.mark.parametrize("amount", [float(2**53 + 1), 1234567890123456800])
async def test_a_confirmation_whose_number_was_rounded_on_the_way_is_never_offered(start, amount):
    async with asking_peer(confirmation("x", amount)) as peer:
        task = await (await desk_of(start, peer)).send("Go.")
    assert (outcomes(task), methods(peer)[-1], replies(peer)) == (["error"], "CancelTask", [])
    assert "too large to arrive exactly" in task.text


@pytest.mark.parametrize("names_request", [False, True])
async def test_a_reply_with_data_reaches_a_foreign_peer_unchanged_through_two_hops(start, names_request):
    asked = {"data": {"name": "pick_seat"}, "metadata": {"adk_type": "function_call"}}
    reply = {"data": {"seat": "12A"}, "metadata": {"adk_type": "function_response"}}
    async with asking_peer(asked) as peer:
        await desk_of(start, peer, id="middle")
        async with calling(await start(relay("middle"), agents=[{"id": "middle"}])) as caller:
            task = await caller.send("Go.")
            part = {"data": {"struct_value": reply["data"]}, "metadata": reply["metadata"]}
            naming = [wire.data_part({"request_id": task.request["request_id"]})] * names_request
            done = await caller.send(*naming, part, "By the window.", task_id=task.id)

    assert (task.text, done.text) == ('b asks: {"name": "pick_seat"}', "Thanks.")
    assert replies(peer) == [[reply, {"text": "By the window."}]]


@pytest.mark.parametrize("smuggled", [{"data": 1}, {"data": 1, "odd": 2}])
async def test_a_reply_cannot_hand_a_peer_any_parts_but_text_and_data(start, smuggled):
    async with asking_peer({"text": "Which seat?"}) as peer:
        a = await desk_of(start, peer)
        task = await a.send("Go.")
        parts = [{"url": "http://127.0.0.1/file"}, smuggled]
        reply = {"request_id": task.request["request_id"], "text": "12A", "original_parts": parts}
        await a.send(reply, task_id=task.id)
    assert replies(peer) == [[{"text": "12A"}]]


@pytest.mark.parametrize(("status", "streaming"), [(307, True), (308, False)])
async def test_a_redirect_within_the_origin_is_followed_with_the_token(start, monkeypatch, status, streaming):
    monkeypatch.setenv("PEER_TOKEN", "token-for-the-peer")

    async def moved(request):
        is_old = request.path.startswith("/old")
        return RedirectResponse(request.path.replace("/old", "/some/path"), status) if is_old else None

    async with foreign_peer(
        greet, streaming=streaming, named="http://127.0.0.1/old", intercept=moved
    ) as peer:
        entry = {"id": "b", "url": peer.url.replace("/some/path", "/old"), "token_env": "PEER_TOKEN"}
        assert (await (await start(relay("b"), agents=[entry])).send("Go.")).text == "Hello, world!"
    assert {request.headers["authorization"] for request in peer.requests} == {"Bearer token-for-the-peer"}


@pytest.mark.parametrize(
    ("status", "target", "cause"),
    [
        (307, None, "which leads to http"),
        (302, "/other", "which leads to /other"),
        (307, "/some/path/", "without end"),
    ],
    ids=["another origin", "no longer a POST", "a loop"],
)
async def test_any_other_redirect_is_an_error_that_says_why(start, status, target, cause):
    async with (
        foreign_peer(greet) as elsewhere,
        canned_peer(lambda *_: RedirectResponse(target or f"{elsewhere.url}/", status)) as peer,
    ):
        task = await (await desk_of(start, peer)).send("Go.")
    assert (outcomes(task), elsewhere.requests) == (["error"], [])
    assert cause in task.text


@pytest.mark.parametrize("turn", [Reply("It has shipped."), ["It has", " shipped."]])
async def test_the_last_chunk_has_no_text_that_a_client_would_show_beside_the_final_message(start, turn):
    async with calling(await start(ScriptedModel(turn))) as caller:
        chunks = [
            e.artifact_update for e in await rest_of(caller.stream("?")) if e.HasField("artifact_update")
        ]
    assert "".join(chunk.artifact.parts[0].text for chunk in chunks) == "It has shipped."
    assert [chunk.artifact.parts[0].text for chunk in chunks if chunk.last_chunk] == [""]


def with_artifact(state, *parts):
    return task_json(state, artifacts=[{"artifactId": "a", "parts": list(parts)}])


@pytest.mark.parametrize(
    ("task", "read"),
    [
        (with_artifact("COMPLETED", {"text": "Total "}, {"text": "12"}, {"data": 34}), "Total 12\n34"),
        (with_artifact("FAILED", {"text": "Card declined"}), "FAILED. Card declined"),
        (with_artifact("INPUT_REQUIRED", {"text": "Which currency?"}), "b asks: Which currency?"),
        (task_json("INPUT_REQUIRED", {"data": {"account": 2**53 + 1}}), "9007199254740993"),
        (
            task_json(
                "COMPLETED",
                {"text": "Hm.", "metadata": {"adk_thought": True}},
                history=[{"messageId": "h", "role": "ROLE_AGENT", "parts": [{"text": "Shipped."}]}],
            ),
            "Shipped.",
        ),
    ],
)
async def test_what_a_peer_says_is_found_wherever_it_puts_it(start, task, read):
    async with canned_peer(lambda method, _: {"task": task} if method == "SendMessage" else task) as peer:
        agent = await start(relay("b"), agents=[{"id": "b", "url": peer.url}])
        assert read in (await agent.send("Go.")).text


async def test_an_approval_in_our_format_is_not_shown_with_a_rounded_number_either(start):
    request = {"type": "approval", "request_id": "r", "asked_by": "b", "text": "Pay?", "tool": "pay"}
    async with asking_peer({"data": request | {"arguments": {"account": 2**53 + 1}}}) as peer:
        done = await (await start(relay("b"), agents=[{"id": "b", "url": peer.url}])).send("Go.")
    assert (done.state, "too large to arrive exactly" in done.text) == ("COMPLETED", True)
