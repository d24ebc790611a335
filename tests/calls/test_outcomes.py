"""A call that may have had its effect is `unknown`, and is not made again unasked."""

import errno
import http.client
import json
import threading
import time
import urllib.request
from contextlib import suppress
from functools import partial

import aiohttp
import anyio
import httpx
import pytest
import requests
from anyio.abc import SocketAttribute

from tests.support.bank import bank
from tests.support.models import calls_then_reports
from tests.support.waiting import eventually, reaches
from tiny_harness import OutcomeUnknown, Plugin, ToolError, ToolUse
from tiny_harness.agent.tools import toolbox
from tiny_harness.concurrency import owning
from tiny_harness.testing import ScriptedModel, call


def outcomes(task):
    return [made["outcome"] for made in task.details["tool_calls"]]


async def test_an_interrupted_call_is_not_repeated_and_the_same_call_then_needs_approval(start):
    refund, paid = bank(hang_first=True)
    model = ScriptedModel(call("refund", amount=5), call("refund", amount=5), "Done.")
    agent = await start(model, [refund])
    task = await agent.send("Refund.", wait=False)
    await eventually(lambda: paid)
    await agent.stop()
    agent = await start(model, [refund])

    asked = await reaches(agent, task.id, "INPUT_REQUIRED")
    assert asked.details["tool_calls"] == [{"name": "refund", "outcome": "unknown"}]
    assert "Outcome unknown" in model.requests[1].messages[-1].text
    assert len(paid) == 1

    assert (await agent.send("yes", task_id=task.id)).text == "Done."
    assert len({key for _, key in paid}) == 2


async def test_an_idempotent_call_is_repeated_with_the_same_key(start):
    refund, paid = bank(hang_first=True)
    tools = {"idempotent": ["refund"], "timeout": 0.5}
    agent = await start(calls_then_reports(call("refund", amount=5)), tools, functions=[refund])

    assert (await agent.send("Refund.")).text == "refunded"
    assert paid == [paid[0]] * 2


async def test_a_call_that_is_canceled_midway_is_recorded_as_unknown(start):
    refund, paid = bank(hang_first=True)
    agent = await start(calls_then_reports(call("refund", amount=5)), [refund])
    task = await agent.send("Refund.", wait=False)
    await eventually(lambda: paid)

    assert (await agent.cancel(task.id)).details["tool_calls"] == [{"name": "refund", "outcome": "unknown"}]


async def with_httpx(url):
    async with httpx.AsyncClient(timeout=0.2, trust_env=False) as client:
        (await client.post(url)).raise_for_status()


async def with_aiohttp(url):
    async with (
        aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(0.2)) as session,
        session.post(url, raise_for_status=True) as response,
    ):
        await response.read()


def _with_requests(url):
    with requests.Session() as session:
        session.trust_env = False
        session.post(url, timeout=0.2).raise_for_status()


def _with_urllib(url):
    urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, b"", timeout=0.2).read()


CLIENTS = {
    "httpx": with_httpx,
    "aiohttp": with_aiohttp,
    "requests": partial(anyio.to_thread.run_sync, _with_requests),
    "urllib": partial(anyio.to_thread.run_sync, _with_urllib),
}
ANSWERS = {
    "silence": None,
    "hang-up": b"",
    "half": b"HTTP/1.1 200 OK\r\ncontent-length: 9\r\n\r\npaid",
    "gateway": b"HTTP/1.1 504 Gateway Timeout\r\ncontent-length: 0\r\n\r\n",
}


async def test_a_tool_whose_http_client_loses_the_answer_is_unknown(start):
    async def answer(stream):
        async with stream:
            # On a busy machine, a client may run out of time before it has sent or read anything.
            with suppress(anyio.EndOfStream, anyio.BrokenResourceError):
                if (answer := ANSWERS[(await stream.receive()).split()[1][1:].decode()]) is None:
                    await anyio.sleep_forever()
                await stream.send(answer)

    async def pay(client: str, fault: str) -> None:
        await CLIENTS[client](f"http://127.0.0.1:{listener.extra(SocketAttribute.local_port)}/{fault}")

    calls = [call("pay", client=client, fault=fault) for client in CLIENTS for fault in ANSWERS]
    agent = await start(ScriptedModel(calls, "Done."), [pay])
    async with await anyio.create_tcp_listener(local_host="127.0.0.1") as listener, owning() as group:
        group.start_soon(listener.serve, answer)
        assert outcomes(await agent.send("Pay.")) == ["unknown"] * 16


def wrapped(error, kind=ValueError):
    try:
        raise kind("The bank failed.") from error
    except kind as outer:
        return outer


def having(kind=Exception, **attributes):
    return type("BankError", (kind,), attributes)()


HALF_JSON = json.JSONDecodeError("Unterminated string", '{"pa', 1)


@pytest.mark.parametrize(
    "error",
    [
        TimeoutError(),
        ConnectionResetError(),
        OutcomeUnknown("The bank is silent."),
        wrapped(http.client.IncompleteRead(b"")),
        ExceptionGroup("", [BrokenPipeError()]),
        wrapped(httpx.ReadTimeout(""), ToolError),
        OSError(errno.EHOSTUNREACH, "No route to host"),
        requests.exceptions.RetryError(),
        httpx.DecodingError(""),
        HALF_JSON,
        EOFError(),
        having(http_status=502),
        having(response={"ResponseMetadata": {"HTTPStatusCode": 504}}),
    ],
    ids=repr,
)
async def test_a_tool_that_pays_and_then_loses_its_answer_is_not_run_again_unasked(start, error):
    paid = []

    def refund() -> None:
        paid.append(1)
        raise error

    asked = await (await start(ScriptedModel(call("refund")), [refund])).send("Refund.")

    assert (asked.state, outcomes(asked), paid) == ("INPUT_REQUIRED", ["unknown"], [1])
    assert "may already have taken effect" in asked.text


@pytest.mark.parametrize(
    "error",
    [
        wrapped(HALF_JSON, ToolError),
        type("RoomUnavailable", (ToolError,), {})("No room."),
        urllib.request.HTTPError("", 404, "Not Found", {}, None),
        having(status=property(lambda _: 1 / 0)),
        having(BaseException),
    ],
    ids=repr,
)
async def test_any_other_failure_is_an_error_that_the_model_reads(start, error):
    async def refund() -> None:
        raise error

    done = await (await start(calls_then_reports(call("refund")), [refund])).send("Refund.")
    assert (done.state, outcomes(done)) == ("COMPLETED", ["error"])


async def test_an_idempotent_call_that_never_answers_is_unknown_and_every_repeat_keeps_its_key(start):
    keys = []

    def refund(use: ToolUse) -> str:
        keys.append(use.idempotency_key)
        if len(keys) == 2:
            raise ValueError("A later failure says nothing of the first try.")
        if len(keys) < 5:
            raise TimeoutError
        return "refunded"

    model = ScriptedModel(
        call("refund"), call("refund"), "I don't know.", call("refund"), call("refund"), "Done."
    )
    retries = {"default": {"maximum_attempts": 2}}
    agent = await start(model, {"idempotent": ["refund"]}, functions=[refund], retries=retries)

    first = await agent.send("Refund.")
    later = await agent.send("Try again, and then refund the same once more.", context_id=first.context_id)

    assert (outcomes(first), outcomes(later)) == (["unknown", "unknown"], ["ok", "ok"])
    assert keys[:5] == [keys[0]] * 5
    assert keys[5] != keys[0]


async def test_a_doubt_that_comes_up_just_before_the_same_call_starts_still_counts(start):
    paid, vetted, go_on = [], [], anyio.Event()

    async def refund() -> None:
        paid.append(1)
        raise TimeoutError

    async def hold_the_first(use):
        vetted.append(use)
        if len(vetted) == 1:
            await go_on.wait()

    plugin = Plugin("slow", before_tool=hold_the_first)
    agent = await start(calls_then_reports(call("refund")), [refund], [plugin])
    held = await agent.send("Refund.", wait=False)
    await eventually(lambda: vetted)
    assert outcomes(await agent.send("Refund, I said.", context_id=held.context_id)) == ["unknown"]
    go_on.set()

    assert "may already have taken effect" in (await reaches(agent, held.id, "INPUT_REQUIRED")).text
    assert paid == [1]


async def test_waiting_for_a_thread_is_not_running(start, monkeypatch):
    monkeypatch.setattr(toolbox, "TOOL_THREADS", 2)
    one_at_a_time = threading.Lock()

    def work(number: int) -> None:
        assert one_at_a_time.acquire(blocking=False)
        time.sleep(0.08)
        one_at_a_time.release()

    # Together they take longer than the time-out, and each takes a small part of it.
    model = ScriptedModel([call("work", number=number) for number in range(40)], "Done.")
    agent = await start(model, {"timeout": 2}, functions=[work])

    assert outcomes(await agent.send("Go.")) == ["ok"] * 40
