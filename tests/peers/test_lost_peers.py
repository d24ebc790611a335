"""Peers that restart, die, move or leave the settings under a delegation."""

import anyio
import pytest
from starlette.responses import JSONResponse

from tests.support.models import relay
from tests.support.mounting import on_starlette, open_host
from tests.support.peers import asking_peer, canned_peer, foreign_peer, methods, outcomes, said, task_json
from tests.support.process import text_of
from tests.support.waiting import eventually, reaches
from tiny_harness import Harness
from tiny_harness.calls import child_checks, delegation

ONE_ATTEMPT = {"default": {"maximum_attempts": 1}}
QUESTION = {"text": "Which currency?"}


def restarting():
    return JSONResponse({}, 503, {"Retry-After": "0.05"})


async def test_a_peer_that_says_when_to_come_back_is_waited_for_beyond_the_attempts(start):
    def answer(method, params):
        return restarting() if len(methods(peer)) < 4 else {"task": task_json("COMPLETED", {"text": "Back."})}

    async with canned_peer(answer) as peer:
        a = await start(relay("b"), agents=[{"id": "b", "url": peer.url}], retries=ONE_ATTEMPT)
        assert (await a.send("Go.")).text == "Back."
    assert methods(peer) == ["SendMessage"] * 4


async def test_a_peer_cannot_put_a_request_off_for_ever(start, clock):
    async with canned_peer(lambda *_: restarting()) as peer:
        a = await start(relay("b"), agents=[{"id": "b", "url": peer.url}], retries=ONE_ATTEMPT)
        task = await a.send("Go.", wait=False)
        await eventually(lambda: len(methods(peer)) > 2)
        clock.stop()
        clock.resume(skipping=delegation.PUT_OFF_SECONDS)
        task = await reaches(a, task.id, "COMPLETED")
    assert (outcomes(task), "503" in task.text) == (["error"], True)


async def test_a_request_that_fails_while_we_stop_costs_no_attempt(start):
    stopping = anyio.Event()

    async def go_down_too(request):
        if request.body and not stopping.is_set():
            await stopping.wait()
            return JSONResponse({}, 502)
        return None

    async with foreign_peer("Back.", intercept=go_down_too) as peer:
        tables = {"agents": [{"id": "b", "url": peer.url}], "retries": ONE_ATTEMPT}
        before = await start(relay("b"), **tables)
        task = await before.send("Go.", wait=False)
        await eventually(lambda: methods(peer))
        before.harness.begin_stop()
        stopping.set()
        await before.stop()
        done = await reaches(await start(relay("b"), **tables), task.id, "COMPLETED")
    assert (outcomes(done), done.text) == (["ok"], "Back.")


async def parked_then_restarted(start, monkeypatch, peer, entries):
    """A task that waits on a question of `peer`, and its agent after a restart with other entries."""
    monkeypatch.setenv("PEER_TOKEN", "token-for-the-peer")
    entry = {"id": "b", "url": peer.url, "token_env": "PEER_TOKEN", "follow_interval": "1h"}
    before = await start(relay("b"), agents=[entry])
    task = await before.send("Go.")
    await before.stop()
    return task, await start(relay("b"), agents=entries)


@pytest.mark.parametrize("renamed", [False, True])
async def test_a_child_whose_entry_is_gone_is_canceled_and_the_model_is_told(start, monkeypatch, renamed):
    async with asking_peer(QUESTION) as peer:
        entries = [{"id": "c", "url": peer.url, "token_env": "PEER_TOKEN"}] if renamed else []
        task, a = await parked_then_restarted(start, monkeypatch, peer, entries)
        done = await a.send("CAD", task_id=task.id)

    assert done.text.strip() == "b is no longer among this agent's peers. The task at b ended CANCELED."
    assert peer.requests[-1].headers["authorization"] == "Bearer token-for-the-peer"


async def test_cancel_reaches_a_child_whose_entry_is_gone_without_a_token_that_is_now_anothers(
    start, monkeypatch
):
    async with asking_peer(QUESTION) as peer, foreign_peer("Hello.") as other:
        entries = [{"id": "c", "url": other.url, "token_env": "PEER_TOKEN"}]
        task, a = await parked_then_restarted(start, monkeypatch, peer, entries)
        await a.cancel(task.id)
        await eventually(lambda: "CancelTask" in methods(peer))
    assert "authorization" not in peer.requests[-1].headers


async def test_a_child_that_is_gone_with_its_entry_is_unknown(start, monkeypatch):
    def answer(method, params):
        is_first = method == "SendMessage"
        return {"task": task_json("INPUT_REQUIRED", QUESTION)} if is_first else JSONResponse({}, 404)

    async with canned_peer(answer) as peer:
        task, a = await parked_then_restarted(start, monkeypatch, peer, [])
        done = await a.send("CAD", task_id=task.id)
    assert (outcomes(done), "could not be canceled" in done.text) == (["unknown"], True)


@pytest.mark.parametrize("binding", ["JSONRPC", "HTTP+JSON"])
async def test_a_peer_that_stays_away_from_its_address_is_given_up(start, monkeypatch, binding):
    monkeypatch.setattr(child_checks, "MISSING_SECONDS", 0.3)
    renamed = anyio.Event()

    async def ask(context, updater):
        await updater.requires_input(said(updater, "Which currency?"))

    async def intercept(request):
        return JSONResponse({}, 404) if renamed.is_set() else None

    async with foreign_peer(ask, binding=binding, intercept=intercept) as peer:
        a = await start(relay("b"), agents=[{"id": "b", "url": peer.url, "follow_interval": 0.1}])
        task = await a.send("Go.")
        renamed.set()
        done = await reaches(a, task.id, "COMPLETED")
    assert (outcomes(done), "no longer at its address" in done.text) == (["unknown"], True)


async def test_a_task_that_stays_in_an_unknown_state_is_given_up(start, monkeypatch):
    monkeypatch.setattr(child_checks, "MISSING_SECONDS", 0.3)
    task = task_json("EXPIRED")
    async with canned_peer(lambda method, _: {"task": task} if method == "SendMessage" else task) as peer:
        a = await start(relay("b"), agents=[{"id": "b", "url": peer.url, "follow_interval": 0.1}])
        done = await a.send("Go.")
    assert (outcomes(done), "a state that we do not know" in done.text) == (["unknown"], True)


async def test_no_push_is_asked_for_that_would_present_the_token_in_the_clear(base_settings, monkeypatch):
    monkeypatch.setenv("PEER_TOKEN", "token-for-the-peer")

    async def wait_for_a_listener(context, updater):
        await eventually(lambda: "SubscribeToTask" in methods(peer))
        await updater.complete(said(updater, "Late."))

    async def never_push(request):  # So that even a failing test sends nothing to that host.
        return JSONResponse({}, 403) if "CreateTaskPush" in request.body else None

    async with (
        foreign_peer(wait_for_a_listener, push=True, intercept=never_push) as peer,
        open_host(base_settings) as host,
    ):
        entry = {"id": "b", "url": peer.url, "token_env": "PEER_TOKEN"}
        settings = host.settings(agents=[entry], server={"base_url": "http://desk.invalid"})
        async with host.serving(on_starlette(Harness(settings, model=relay("b")))):
            assert text_of(await host.send("Go.")) == "Late."
    assert "CreateTaskPushNotificationConfig" not in methods(peer)
